"""One self-contained HTML page that compares runs."""

from dgod_d2.report.page import write_report

__all__ = ["write_report"]
