"""What a case may state in place of the calibrated tolerance."""

from typing import Annotated

from pydantic import Field

from equiv.records.spec import Spec

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Tolerance(Spec):
    atol: Amount | None = None
    rtol: Amount | None = None
