"""A read-only agent over two synthetic services, and an operator that may restart them."""

from typing import Literal

from ollama_agent import Agent, tool

Service = Literal["catalog", "search"]

STATUS = {"catalog": "healthy", "search": "degraded"}


def get_service_status(service: Service) -> dict[str, str]:
    """Get the health of a service.

    Args:
        service: The service to check.
    """
    return {"service": service, "status": STATUS[service], "source": "synthetic example data"}


def _is_healthy(service: Service) -> bool:
    return STATUS[service] == "healthy"


@tool(writes=True, timeout=30, state=get_service_status, reconcile=_is_healthy)
def restart_service(service: Service) -> str:
    """Restart a service.

    Args:
        service: The service to restart.
    """
    STATUS[service] = "healthy"
    return f"{service} was restarted and is healthy."


agent = Agent(tools=[get_service_status], options={"temperature": 0})
operator = agent.replace(tools=[get_service_status, restart_service])
