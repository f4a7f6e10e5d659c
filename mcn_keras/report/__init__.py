"""Plots and the HTML report."""

from mcn_keras.report.run_report import write_report

__all__ = ["write_report"]
