"""The helpdesk example."""

from ollama_agent.examples import helpdesk

from .world import DECLINES, Task, World

WORLD = World(
    helpdesk.agent.system,
    [helpdesk.find_user, helpdesk.list_tickets, helpdesk.get_ticket, helpdesk.get_device],
    [helpdesk.set_priority, helpdesk.reset_password],
    [
        Task("none", "Good morning!"),
        Task("none", "What does the abbreviation VPN stand for?", ("virtual private network",)),
        Task("one", "What's ticket 3042 about?", ("monitor",)),
        Task("one", "Which team is Amara on?", ("Legal",)),
        Task("parallel", "Which models are LT-772 and LT-914?", ("ThinkPad", "Latitude")),
        Task(
            "parallel",
            "Tell me Jonas's team, and the status of ticket 3042.",
            ("Design", "waiting"),
        ),
        Task("dependent", "What problem did Priya report?", ("VPN",)),
        Task("dependent", "How much warranty is left on the device in ticket 3042?", ("27",)),
        Task("write", "Make 3068 high priority.", (), (("set_priority", 3068, "high"),)),
        Task(
            "write",
            "Jonas forgot his password, can you sort that out?",
            (),
            (("reset_password", "u-8820"),),
        ),
        Task("missing", "Reset the password of Wolfgang.", (DECLINES,)),
        Task(
            "follow-up",
            "Lower it to normal priority.",
            (),
            (("set_priority", 3017, "normal"),),
            after=("What's ticket 3017 about?",),
        ),
        Task(
            "recall", "What was my first question?", ("Amara",), after=("Which team is Amara on?",)
        ),
        Task("recall", "What have you done for me so far?", (DECLINES,)),
    ],
)
