from ..building.edit_file import Edit, load_edit  # noqa: F401
from ..edits.record import Edits  # noqa: F401
