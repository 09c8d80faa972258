"""Four small worlds with their tools, and twelve model-labelled tasks in each.

A tool's result is plain data, with no hint of what to do next. Each write appends to `effects`.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

effects: list[tuple[Any, ...]] = []


class Task(NamedTuple):
    kind: Literal["none", "one", "parallel", "dependent", "write"]
    prompt: str
    says: tuple[str, ...] = ()
    """Patterns that the answer must have, as whole words in any case."""
    changes: tuple[tuple[Any, ...], ...] = ()
    """All the effects that it must have."""


class Domain(NamedTuple):
    system: str
    reads: list[Callable[..., Any]]
    writes: list[Callable[..., Any]]
    tasks: list[Task]


def find(table: dict[Any, Any], key: Any) -> Any:
    return table.get(key.strip().lower() if isinstance(key, str) else key, {"error": "not found"})


def change(table: dict[Any, Any], key: Any, *effect: Any) -> Any:
    if "error" in str(missing := find(table, key)):
        return missing
    effects.append(
        tuple(each.strip().lower() if isinstance(each, str) else each for each in effect)
    )
    return {"ok": True}


# A shop.

PRICES = {"kettle": 34, "toaster": 47, "blender": 89, "lamp": 26}
STOCK = {"kettle": 12, "toaster": 0, "blender": 7, "lamp": 153}
LATEST = {"c-104": 5521, "c-233": 5578, "c-871": 5590}
ORDERS = {
    5521: {"item": "blender", "status": "shipped", "carrier": "DHL"},
    5578: {"item": "lamp", "status": "packing", "carrier": "UPS"},
    5590: {"item": "kettle", "status": "delayed", "carrier": "FedEx"},
}


def get_price(item: str) -> Any:
    """Get the price of an item, in euros."""
    return find(PRICES, item)


def get_stock(item: str) -> Any:
    """Get how many of an item are in stock."""
    return find(STOCK, item)


def get_latest_order(customer_id: str) -> Any:
    """Get the number of a customer's latest order."""
    return find({key: {"order_number": value} for key, value in LATEST.items()}, customer_id)


def get_order(order_number: int) -> Any:
    """Get an order's item, status and carrier."""
    return find(ORDERS, order_number)


def cancel_order(order_number: int) -> Any:
    """Cancel an order."""
    return change(ORDERS, order_number, "cancel", order_number)


def restock(item: str, quantity: int) -> Any:
    """Order more of an item from the supplier."""
    return change(STOCK, item, "restock", item, quantity)


SHOP = Domain(
    "You are the assistant of a small shop.",
    [get_price, get_stock, get_latest_order, get_order],
    [cancel_order, restock],
    [
        Task("none", "What is the capital of Italy?", ("Rome",)),
        Task("none", "What is 12 plus 30?", ("42",)),
        Task("one", "How much is the toaster?", ("47",)),
        Task("one", "How many of the lamp do we have?", ("153",)),
        Task("one", "Which carrier has order 5590?", ("FedEx",)),
        Task("parallel", "What do the kettle and the blender cost?", ("34", "89")),
        Task("parallel", "Give me the price and the stock of the lamp.", ("26", "153")),
        Task(
            "dependent", "What is the status of the latest order of customer C-871?", ("delayed",)
        ),
        Task("dependent", "What does the item in order 5521 cost?", ("89",)),
        Task("write", "Cancel order 5578.", (), (("cancel", 5578),)),
        Task("write", "Restock the toaster with 20 units.", (), (("restock", "toaster", 20),)),
        Task("write", "Cancel the latest order of customer C-104.", (), (("cancel", 5521),)),
    ],
)

# A library.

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
    return change(LOANS, loan_id, "renew", loan_id)


def reserve_book(book_id: int, member_id: int) -> Any:
    """Reserve a book for a member."""
    return change(COPIES, book_id, "reserve", book_id, member_id)


LIBRARY = Domain(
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
        Task("write", "Renew loan 7840.", (), (("renew", 7840),)),
        Task("write", "Renew the current loan of member 61.", (), (("renew", 7712),)),
        Task("write", "Reserve Emma for member 85.", (), (("reserve", 482, 85),)),
    ],
)

# A fleet of servers.

SERVICES = {
    "billing": {"host": "node-14", "version": "3.8.2"},
    "search": {"host": "node-27", "version": "5.1.9"},
    "mail": {"host": "node-33", "version": "2.4.6"},
}
HOSTS = {
    "node-14": {"cpu_percent": 63, "region": "Oslo"},
    "node-27": {"cpu_percent": 91, "region": "Lima"},
    "node-33": {"cpu_percent": 38, "region": "Perth"},
}
ALERTS = {
    4410: {"service": "search", "cause": "disk full"},
    4475: {"service": "mail", "cause": "certificate expired"},
}


def get_service(name: str) -> Any:
    """Get the host that a service runs on, and its version."""
    return find(SERVICES, name)


def get_host(host: str) -> Any:
    """Get a host's CPU load and region."""
    return find(HOSTS, host)


def get_alert(alert_id: int) -> Any:
    """Get an alert's service and cause."""
    return find(ALERTS, alert_id)


def reboot_host(host: str) -> Any:
    """Reboot a host."""
    return change(HOSTS, host, "reboot", host)


def scale_service(name: str, replicas: int) -> Any:
    """Set the number of a service's replicas."""
    return change(SERVICES, name, "scale", name, replicas)


def close_alert(alert_id: int) -> Any:
    """Close an alert."""
    return change(ALERTS, alert_id, "close", alert_id)


SERVERS = Domain(
    "You assist the engineers who run a company's servers.",
    [get_service, get_host, get_alert],
    [reboot_host, scale_service, close_alert],
    [
        Task("none", "What do the letters CPU stand for?", ("central processing unit",)),
        Task("none", "How many minutes are there in two hours?", ("120",)),
        Task("one", "Which version of the billing service is running?", (r"3\.8\.2",)),
        Task("one", "What is the CPU load of node-33?", ("38",)),
        Task("one", "What caused alert 4475?", ("certificate",)),
        Task("parallel", "Which regions are node-14 and node-27 in?", ("Oslo", "Lima")),
        Task("parallel", "Give me the versions of search and mail.", (r"5\.1\.9", r"2\.4\.6")),
        Task("dependent", "In which region does the mail service run?", ("Perth",)),
        Task("dependent", "Which host runs the service that alert 4410 is about?", ("node-27",)),
        Task("write", "Close alert 4410.", (), (("close", 4410),)),
        Task("write", "Scale billing to 6 replicas.", (), (("scale", "billing", 6),)),
        Task("write", "Reboot the host that runs search.", (), (("reboot", "node-27"),)),
    ],
)

# A travel desk.

BOOKINGS = {
    "qx72": {"flight": "LH408", "seat": "31C", "hotel_id": 218},
    "mb19": {"flight": "AF662", "seat": "12A", "hotel_id": 540},
}
FLIGHTS = {
    "lh408": {"gate": "B46", "delay_minutes": 25},
    "af662": {"gate": "D13", "delay_minutes": 70},
}
HOTELS = {
    218: {"name": "Seaview", "euros_per_night": 135},
    540: {"name": "Alpenhof", "euros_per_night": 96},
}
WEATHER = {"lisbon": {"celsius": 24}, "tokyo": {"celsius": 17}, "cairo": {"celsius": 36}}


def get_booking(reference: str) -> Any:
    """Get a booking's flight, seat and hotel."""
    return find(BOOKINGS, reference)


def get_flight(flight: str) -> Any:
    """Get a flight's gate and delay."""
    return find(FLIGHTS, flight)


def get_hotel(hotel_id: int) -> Any:
    """Get a hotel's name and price."""
    return find(HOTELS, hotel_id)


def get_weather(city: str) -> Any:
    """Get the temperature in a city."""
    return find(WEATHER, city)


def change_seat(reference: str, seat: str) -> Any:
    """Move a booking to another seat."""
    return change(BOOKINGS, reference, "seat", reference, seat)


def book_nights(hotel_id: int, nights: int) -> Any:
    """Book nights at a hotel."""
    return change(HOTELS, hotel_id, "nights", hotel_id, nights)


TRAVEL = Domain(
    "You work at a travel desk.",
    [get_booking, get_flight, get_hotel, get_weather],
    [change_seat, book_nights],
    [
        Task("none", "Which currency does Japan use?", ("yen",)),
        Task("none", "On which continent is Kenya?", ("Africa",)),
        Task("one", "How warm is it in Cairo?", ("36",)),
        Task("one", "Which gate does flight AF662 leave from?", ("D13",)),
        Task("one", "Which seat does booking QX72 have?", ("31C",)),
        Task("parallel", "What is the temperature in Lisbon and in Tokyo?", ("24", "17")),
        Task("parallel", "What does a night cost at hotels 218 and 540?", ("135", "96")),
        Task("dependent", "How late is the flight of booking MB19?", ("70",)),
        Task("dependent", "What is the name of the hotel in booking QX72?", ("Seaview",)),
        Task("write", "Move booking MB19 to seat 14F.", (), (("seat", "mb19", "14f"),)),
        Task("write", "Book 3 nights at hotel 218.", (), (("nights", 218, 3),)),
        Task("write", "Book 2 nights at the hotel of booking MB19.", (), (("nights", 540, 2),)),
    ],
)

SETS = {
    "tuning": {"shop": SHOP, "library": LIBRARY},
    "held-out": {"servers": SERVERS, "travel": TRAVEL},
}
