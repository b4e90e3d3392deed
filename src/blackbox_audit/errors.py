from typing import Any


class AuditError(ValueError):
    """An error in the user's input or environment. The command line prints its message without a traceback.

    `partial_result` is an `AuditResult` with the attacks that had finished when `audit` failed, or None.
    """

    partial_result: Any = None


class QueryBudgetError(AuditError):
    """A batch was not sent because it would have exceeded `max_total_queries`."""
