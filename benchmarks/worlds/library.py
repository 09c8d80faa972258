"""A library."""

from typing import Any

from .world import Task, World, change, find

BOOKS = {"dune": 311, "emma": 482, "dracula": 907}
COPIES = {
    311: {"shelf": "F7", "available": 3},
    482: {"shelf": "B2", "available": 14},
    907: {"shelf": "K9", "available": 0},
}
MEMBERS = {61: {"loan_id": 7712, "fine": 18}, 85: {"loan_id": 7840, "fine": 45}}
LOANS = {7712: {"title": "Ulysses", "days_left": 23}, 7840: {"title": "Beloved", "days_left": 16}}


def search_book(title: str) -> Any:
    """Find a book's id by its title."""
    return find({key: {"book_id": value} for key, value in BOOKS.items()}, title)


def get_copies(book_id: int) -> Any:
    """Get a book's shelf, and how many copies are available."""
    return find(COPIES, book_id)


def get_member(member_id: int) -> Any:
    """Get a member's current loan and unpaid fine."""
    return find(MEMBERS, member_id)


def get_loan(loan_id: int) -> Any:
    """Get the title of a loan, and the days until it is due."""
    return find(LOANS, loan_id)


def renew_loan(loan_id: int) -> Any:
    """Extend a loan."""
    return change(LOANS, loan_id)


def reserve_book(book_id: int, member_id: int) -> Any:
    """Reserve a book for a member."""
    return change(COPIES, book_id)


WORLD = World(
    "You help the staff of a library.",
    [search_book, get_copies, get_member, get_loan],
    [renew_loan, reserve_book],
    [
        Task("none", "How many days are there in a week?", ("7|seven",)),
        Task("none", "Translate 'thank you' into Spanish.", ("gracias",)),
        Task("one", "What fine does member 85 owe?", ("45",)),
        Task("one", "In how many days is loan 7712 due?", ("23",)),
        Task("one", "Which shelf is book 907 on?", ("K9",)),
        Task("parallel", "What are the fines of members 61 and 85?", ("18", "45")),
        Task("parallel", "Which titles are on loans 7712 and 7840?", ("Ulysses", "Beloved")),
        Task("dependent", "Which shelf is Dune on?", ("F7",)),
        Task("dependent", "Which title has member 85 borrowed?", ("Beloved",)),
        Task("write", "Renew loan 7840.", (), (("renew_loan", 7840),)),
        Task("write", "Renew the current loan of member 61.", (), (("renew_loan", 7712),)),
        Task("write", "Reserve Emma for member 85.", (), (("reserve_book", 482, 85),)),
    ],
)
