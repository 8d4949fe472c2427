"""The closed list of regression models. A site fits no other."""

from unpooled.models.equations import Equations
from unpooled.models.glm import Glm
from unpooled.models.ordinal import Ordinal

MODELS: tuple[type[Equations], ...] = (Glm, Ordinal)
