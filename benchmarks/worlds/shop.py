"""A shop."""

from typing import Any

from .world import Task, World, change, find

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
    return change(ORDERS, order_number)


def restock(item: str, quantity: int) -> Any:
    """Order more of an item from the supplier."""
    return change(STOCK, item)


WORLD = World(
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
        Task("write", "Cancel order 5578.", (), (("cancel_order", 5578),)),
        Task("write", "Restock the toaster with 20 units.", (), (("restock", "toaster", 20),)),
        Task("write", "Cancel the latest order of customer C-104.", (), (("cancel_order", 5521),)),
    ],
)
