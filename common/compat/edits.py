from ..building.edit_file import Edit, load_edit
from ..edits.record import *
