"""Tell the proxy's user what is wrong with each exchange as it passes."""

from .. import findings
from .._util.asgi import log
from .._util.text import one_line
from ..findings import Exchange


class Reporter:
    """Logs each finding the first time that it comes, and each error of the server's."""

    def __init__(self) -> None:
        self.count = 0
        """How many findings it has logged."""
        self._seen = findings.Seen()

    def report(self, label: str, exchange: Exchange) -> None:
        """Log an exchange's new findings. `label` says which exchange it is."""
        reply = exchange.reply
        if (
            reply
            and reply.status != 200
            and (fault := reply.fault(str(exchange.payload.get("model"))))
        ):
            log.warning("%s: %s", label, one_line(str(fault), 600))
        for finding in self._seen.new(findings.of_exchange(exchange)):
            log.warning("%s: %s", label, finding.text)
            self.count += 1
