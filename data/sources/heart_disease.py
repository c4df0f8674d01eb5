"""Four hospitals' patients (Janosi, Steinbrunn, Pfisterer and Detrano; UCI, CC BY 4.0)."""

from fedpareto.core.errors import UserError, suggest
from fedpareto.data.downloads import fetch
from fedpareto.data.tables.cells import Sheet
from fedpareto.data.tables.reading import Reading
from fedpareto.data.tables.site import read_table
from fedpareto.data.tables.table import Table

from .table import OwnTables

URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/"
HEADER = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal disease"
_CHECKSUMS = {
    "cleveland": "2d91a8ff69cfd9616aa47b59d6f843db",
    "hungarian": "22e96bee155b5973568101c93b3705f6",
    "switzerland": "9a87f7577310b3917730d06ba9349e20",
    "va": "4249d03ca7711e84f4444768c9426170",
}


class HeartDisease(OwnTables):
    """The last column grades the disease from 0 to 4; any grade above 0 counts as `yes`."""

    def _table(self, name: str) -> Table:
        if name not in _CHECKSUMS:
            raise UserError(
                f"Source heart-disease has no client {name!r}.{suggest(name, _CHECKSUMS)}"
            )
        content = fetch("heart-disease", f"{URL}processed.{name}.data", _CHECKSUMS[name])
        rows = [line.split(",") for line in content.decode().split()]
        graded = ([*cells, "no" if grade == "0" else "yes"] for *cells, grade in rows)
        sheet = Sheet.of_rows(name, HEADER.split(), enumerate(graded, 1), Reading())
        return read_table(sheet, self.job)
