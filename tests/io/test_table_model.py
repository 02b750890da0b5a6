from otflow_ext._io.table_model import TableModel
from otflow_ext._models.flow import OTFlow


def test_positional_context_columns_follow_the_modelled_ones():
    model = TableModel(OTFlow(2, context=3))
    assert (model.columns, model.context_columns) == (["0", "1"], ["2", "3", "4"])
