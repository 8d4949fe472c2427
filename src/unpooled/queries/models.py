"""The closed list of regression models. A site fits no other."""

from unpooled.queries.equations import Equations
from unpooled.queries.glm import Glm
from unpooled.queries.ordinal import Ordinal

MODELS: tuple[type[Equations], ...] = (Glm, Ordinal)
