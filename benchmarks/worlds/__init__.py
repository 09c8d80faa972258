"""Small worlds with their tools, and model-labelled tasks in each."""

from . import garage, helpdesk, home, library, school, servers, shop, travel

TUNING = {
    "shop": shop.WORLD,
    "library": library.WORLD,
    "servers": servers.WORLD,
    "travel": travel.WORLD,
    "helpdesk": helpdesk.WORLD,
    "home": home.WORLD,
}
HELD_OUT = {"garage": garage.WORLD, "school": school.WORLD}
"""No wording or rule may be chosen by its effect on these."""
