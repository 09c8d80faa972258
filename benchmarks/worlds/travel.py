"""A travel desk."""

from typing import Any

from .world import Task, World, change, find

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
    return change(BOOKINGS, reference)


def book_nights(hotel_id: int, nights: int) -> Any:
    """Book nights at a hotel."""
    return change(HOTELS, hotel_id)


WORLD = World(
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
        Task("write", "Move booking MB19 to seat 14F.", (), (("change_seat", "mb19", "14f"),)),
        Task("write", "Book 3 nights at hotel 218.", (), (("book_nights", 218, 3),)),
        Task(
            "write", "Book 2 nights at the hotel of booking MB19.", (), (("book_nights", 540, 2),)
        ),
    ],
)
