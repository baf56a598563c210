"""Writing the report and its page, whether or not the job is finished."""

from typing import Any

from quantrun.atomic import write_json
from quantrun.output import OutputFolder
from quantrun.page.rendering import render_page


def save_report(report: dict[str, Any], output: OutputFolder, is_finished: bool) -> None:
    write_json(output.report_draft, report)
    output.write(output.page, render_page(report))
    if is_finished:
        output.finish(report)
