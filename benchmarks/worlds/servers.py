"""A fleet of servers."""

from typing import Any

from .world import Task, World, change, find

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
    return change(HOSTS, host)


def scale_service(name: str, replicas: int) -> Any:
    """Set the number of a service's replicas."""
    return change(SERVICES, name)


def close_alert(alert_id: int) -> Any:
    """Close an alert."""
    return change(ALERTS, alert_id)


WORLD = World(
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
        Task("write", "Close alert 4410.", (), (("close_alert", 4410),)),
        Task("write", "Scale billing to 6 replicas.", (), (("scale_service", "billing", 6),)),
        Task("write", "Reboot the host that runs search.", (), (("reboot_host", "node-27"),)),
    ],
)
