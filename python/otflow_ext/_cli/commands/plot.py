"""`otflow plot`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from typer import Option, echo

from otflow_ext._cli import options
from otflow_ext._cli.output_checks import IMAGE_SUFFIXES, check_output
from otflow_ext._cli.table_options import add_table_options, open_table
from otflow_ext._io.load_model import load_flow
from otflow_ext._io.table_reader.source import ReadOptions
from otflow_ext._plotting import save_figure

if TYPE_CHECKING:
    from otflow_ext._io.comparison import Comparison
    from otflow_ext._io.table_model import TableModel

_MAX_LISTED_COLUMNS = 6
_HELD_OUT_TITLES = {
    "file": "held-out rows",
    "validation": "the fit's validation rows, if the table is in its training order",
    "leave-one-out": "the table's own rows, each against the others (not held out)",
}


@add_table_options
def run_plot(
    read_options: ReadOptions,
    model: options.ModelPath,
    data: options.OptionalDataPath = None,
    output: options.ImageOutput = Path("otflow-plot.png"),
    columns: Annotated[list[str] | None, Option(help="Up to twelve; by default six.")] = None,
    held_out: Annotated[Path | None, Option(help="A table of rows that fit did not see.")] = None,
    backend: options.Backend = "auto",
) -> None:
    """Plot a table against the model's samples, and print how alike they are."""
    from otflow_ext._io.comparison import collect_comparison
    from otflow_ext._io.table_model import TableModel
    from otflow_ext._plotting.tables import choose_columns, plot_model

    check_output(output, model, data, held_out, suffixes=IMAGE_SUFFIXES)
    table_model = TableModel(load_flow(model), backend)
    table, held_out_table = (
        open_table(path, read_options, table_model.names) if path else None
        for path in (data, held_out)
    )
    names = choose_columns(table_model, options.parse_column_names(columns, table_model.names))
    comparison = collect_comparison(table_model, table, held_out_table)
    save_figure(plot_model(table_model, comparison, names), output)
    for line in _describe_comparison(table_model, comparison):
        echo(line)
    echo(f"saved {output}")


def _describe_comparison(model: "TableModel", comparison: "Comparison") -> Iterator[str]:
    samples, data, is_out_of_range, held_out = comparison
    if data is None or is_out_of_range is None or held_out is None:
        return
    from otflow_ext._io import sample_quality as quality

    fractions = is_out_of_range.mean(0)
    indices = np.argsort(-fractions, kind="stable")[: np.count_nonzero(fractions)]
    listed = [f"{model.names[i]!r} {fractions[i]:.2%}" for i in indices[:_MAX_LISTED_COLUMNS]]
    more = f" and {len(indices) - len(listed)} more columns" if len(indices) > len(listed) else ""
    yield f"samples outside the table's range: {', '.join(listed) or 'none'}{more}"
    is_category = np.isin(model.names, model.discrete_columns)
    real, real_title = data, "rows of the table"
    if held_out.source == "file":
        real, real_title = held_out.rows, "held-out rows"
    if min(len(real), len(data)) < quality.MIN_CLASSIFIER_ROWS:
        yield f"the scores need at least {quality.MIN_CLASSIFIER_ROWS} {real_title}"
        return
    count = min(len(real), len(samples))
    auc = quality.compute_classifier_auc(real[:count], samples[:count], is_category)
    yield (
        f"real against synthetic: classifier AUC {auc:.3f} on {count} {real_title} "
        "(0.5 is indistinguishable, 1 is separable)"
    )
    reference_count, total = len(held_out.reference), held_out.reference_row_count
    searched = f"{reference_count} of {total}" if reference_count < total else total
    kind = "rows of the table" if held_out.source == "leave-one-out" else "training rows"
    yield f"distance to the closest of {searched} {kind}:"
    summaries = quality.summarize_closest_records(
        samples, held_out, is_category[: len(model.columns)]
    )
    for title, summary in zip(
        ("samples", _HELD_OUT_TITLES[held_out.source]), summaries, strict=True
    ):
        yield (
            f"  median {summary.median:.3f}, 5th percentile {summary.fifth_percentile:.3f}, "
            f"{summary.copy_fraction:.1%} exact copies: {title}"
        )
