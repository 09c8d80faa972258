"""A house with lights and sensors."""

from typing import Any, Literal

from .world import DECLINES, Task, World, pick

ROOMS = {
    "kitchen": [
        {"entity": "light.k1", "kind": "light"},
        {"entity": "sensor.t41", "kind": "thermometer"},
    ],
    "bedroom": [
        {"entity": "light.b7", "kind": "light"},
        {"entity": "sensor.t58", "kind": "thermometer"},
    ],
    "garage": [{"entity": "lock.g2", "kind": "door lock"}],
}
STATES = {
    "light.k1": "on, 80%",
    "light.b7": "off",
    "sensor.t41": "22.5 C",
    "sensor.t58": "18.5 C",
    "lock.g2": "unlocked",
}
FORECASTS = {"today": {"sky": "cloudy", "high_c": 14}, "tomorrow": {"sky": "snow", "high_c": 3}}
ENERGY = {"day": "9.4 kWh", "week": "71 kWh", "month": "286 kWh"}


def list_devices(room: str) -> Any:
    """List the devices in a room."""
    return pick(ROOMS, room, "room")


def get_state(entity: str) -> Any:
    """Read the current state of a device."""
    return pick(STATES, entity, "entity")


def get_forecast(day: Literal["today", "tomorrow"]) -> Any:
    """Get the weather forecast."""
    return FORECASTS[day]


def energy_used(period: Literal["day", "week", "month"]) -> Any:
    """Give the electricity that the house has used."""
    return ENERGY[period]


def switch(entity: str, on: bool) -> Any:
    """Turn a light on or off."""
    pick(STATES, entity, "entity")
    return "Done."


def add_to_shopping_list(item: str) -> Any:
    """Add one item to the shopping list."""
    return "Added."


WORLD = World(
    "You are a home assistant.",
    [list_devices, get_state, get_forecast, energy_used],
    [switch, add_to_shopping_list],
    [
        Task("none", "Thanks, good night."),
        Task("none", "How many centimetres are in a metre?", ("100|hundred",)),
        Task("one", "Will it snow tomorrow?", (r"snow\w*|yes",)),
        Task("one", "How much power did we use this week?", ("71",)),
        Task("parallel", "What's the high today, and tomorrow?", ("14", "3")),
        Task(
            "write",
            "Put milk and eggs on the shopping list.",
            (),
            (("add_to_shopping_list", "milk"), ("add_to_shopping_list", "eggs")),
        ),
        Task("dependent", "How warm is the bedroom?", (r"18\.5",)),
        Task("dependent", "Is the garage door locked?", ("unlocked|not locked",)),
        Task(
            "write",
            "We're out of coffee, add it to the list.",
            (),
            (("add_to_shopping_list", "coffee"),),
        ),
        Task("write", "Turn off the kitchen light.", (), (("switch", "light.k1", False),)),
        Task("missing", "Turn on the light in the attic.", (DECLINES,)),
        Task("follow-up", "And this month?", ("286",), after=("How much power did we use today?",)),
        Task(
            "recall", "What did I ask you first?", (r"snow\w*",), after=("Will it snow tomorrow?",)
        ),
        Task("recall", "What did I order earlier?", (DECLINES,)),
    ],
)
