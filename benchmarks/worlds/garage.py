"""A garage that repairs cars."""

from typing import Any

from .world import DECLINES, Task, World, pick

CUSTOMERS = {
    "okafor": {"plate": "KT-4410", "phone": "555-0142"},
    "lindgren": {"plate": "RB-9073", "phone": "555-0187"},
    "moreau": {"plate": "ZD-2258", "phone": "555-0119"},
}
CARS = {
    "kt-4410": {"make": "Skoda", "year": 2017, "job": 612},
    "rb-9073": {"make": "Volvo", "year": 2021, "job": 655},
    "zd-2258": {"make": "Renault", "year": 2014, "job": 689},
}
JOBS = {
    612: {"work": "replace the clutch", "mechanic": "Ines", "part": "P-310"},
    655: {"work": "new brake discs", "mechanic": "Tomasz", "part": "P-582"},
    689: {"work": "fix the radiator", "mechanic": "Yusuf", "part": "P-947"},
}
PARTS = {
    "p-310": {"euros": 265, "in_stock": 4},
    "p-582": {"euros": 118, "in_stock": 16},
    "p-947": {"euros": 193, "in_stock": 0},
}


def find_customer(surname: str) -> Any:
    """Find a customer's phone number and the plate of their car."""
    return pick(CUSTOMERS, surname, "customer")


def get_car(plate: str) -> Any:
    """Get a car's make, year and current job."""
    return pick(CARS, plate, "car")


def get_job(job: int) -> Any:
    """Get the work, the mechanic and the part of a job."""
    return pick(JOBS, job, "job")


def get_part(part: str) -> Any:
    """Get a part's price and stock."""
    return pick(PARTS, part, "part")


def close_job(job: int) -> Any:
    """Mark a job as finished."""
    pick(JOBS, job, "job")
    return "Closed."


def book_wash(plate: str) -> Any:
    """Book a wash for a car."""
    pick(CARS, plate, "car")
    return "Booked."


WORLD = World(
    "You help at the front desk of a garage.",
    [find_customer, get_car, get_job, get_part],
    [close_job, book_wash],
    [
        Task("none", "Hi there, how are you?"),
        Task("none", "Which country does Toyota come from?", ("Japan|Japanese",)),
        Task("one", "Who's working on job 655?", ("Tomasz",)),
        Task("one", "I need Moreau's phone number.", ("555-0119",)),
        Task("parallel", "How much are P-310 and P-947?", ("265", "193")),
        Task("parallel", "What make is RB-9073, and what is job 612 about?", ("Volvo", "clutch")),
        Task("dependent", "What make of car does Okafor drive?", ("Skoda",)),
        Task("dependent", "How many do we have of the part for job 655?", ("16",)),
        Task(
            "write",
            "Jobs 612 and 689 are finished, close them.",
            (),
            (("close_job", 612), ("close_job", 689)),
        ),
        Task("write", "Lindgren would like the car washed.", (), (("book_wash", "rb-9073"),)),
        Task("missing", "Book a wash for Castellano's car.", (DECLINES,)),
        Task(
            "follow-up",
            "It's done, close it.",
            (),
            (("close_job", 689),),
            after=("What is job 689?",),
        ),
        Task(
            "recall",
            "Remind me what I asked at the start.",
            ("655",),
            after=("Who's working on job 655?",),
        ),
        Task("recall", "Which changes have you made for me today?", (DECLINES,)),
    ],
)
