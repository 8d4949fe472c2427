"""The dates of Stata, SPSS and SAS, which are numbers that only a display format marks as dates."""

import re
from typing import TYPE_CHECKING

import numpy as np

from unpooled.formula.values import Dates, Floats

if TYPE_CHECKING:
    import polars as pl

_SECOND, _DAY = 1e6, 86_400e6
_1960, _1582 = (np.datetime64(each, "us").astype(float) for each in ("1960-01-01", "1582-10-14"))
_FIRST, _LAST = (np.datetime64(each, "us").astype(float) for each in ("0001-01-01", "9999-12-31T23:59:59"))

# SAS's European formats start with EUR or a language, as in EURDFDD and DEUDFDD.
_SAS_DAYS = (
    r"DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|DAY|DOWNAME|JULDAY|JULIAN|MONNAME|MONTH|MONYY|QTRR?"
    r"|WEEK(DAY|DAT[EX]|[UVW])|WORDDAT[EX]|YEAR|YYMON|YYWEEK[UVW]|MINGUO|NENGO|H(EB)?DATE|PDJUL[GI]"
    r"|(B|E|IS|ND)8601DA|NLDATE[A-Z]*|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
)
_SAS_SECONDS = (
    r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WEEKV|WKDATX|YEAR|YYQC)|(B|E|IS|ND)8601(D[NTXZ]|LX)"
    r"|NLDATM[A-Z]*|[A-Z]{3}DFDT"
)
# For each package: formats, the moment that their numbers count from, and their unit in microseconds.
_COUNTS = {
    "Stata": ((r"%-?t?d.*", _1960, _DAY), (r"%-?t[cC].*", _1960, 1e3)),
    "SPSS": ((r"[AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR", _1582, _SECOND),),
    "SAS": ((_SAS_DAYS, _1960, _DAY), (_SAS_SECONDS, _1960, _SECOND)),
}
_PERIODS_A_YEAR = {"w": 52, "m": 12, "q": 4, "h": 2}
_TIME_OF_DAY = r"D?TIME|HHMM|TOD|TIMEAMPM|(B|E|IS)8601TM"


def as_shown(series: "pl.Series", package: str, form: str) -> "pl.Series":
    """Numbers as dates or times of day, if their format says so. One past their range stays a numeral."""
    import polars as pl

    numbers = series.cast(float).to_numpy()
    if re.fullmatch(_TIME_OF_DAY, form):
        clocks = pl.Series(numbers % 86_400 * 1e9).cast(pl.Int64, strict=False).cast(pl.Time).cast(pl.String)
        # Only TOD and TIMEAMPM drop whole days. Under the others, 25 hours is a duration, and not 01:00.
        fits = series.is_between(0, 86_400, "left") | (form in ("TOD", "TIMEAMPM"))
        return clocks.zip_with(fits, series.cast(pl.String))
    if (moments := _microseconds(numbers, package, form)) is None:
        return series
    within = (moments >= _FIRST) & (moments <= _LAST)
    local = np.where(within, moments, np.nan).astype("datetime64[us]")
    if (within | np.isnan(moments)).all():
        return pl.Series(local)
    texts = pl.Series([*Dates(local, np.full(len(local), np.nan))])
    return texts.zip_with(pl.Series(within), series.cast(pl.String))


def _microseconds(numbers: Floats, package: str, form: str) -> Floats | None:
    """Since 1970. A week, month, quarter or half-year is its first day."""
    for pattern, start, unit in _COUNTS[package]:
        if re.fullmatch(pattern, form):
            return np.round((np.floor(numbers) if unit == _DAY else numbers) * unit) + float(start)
    if not (period := re.match(r"%-?t([wmqh])", form)):
        return None
    count = _PERIODS_A_YEAR[period[1]]
    years, part = np.divmod(np.floor(np.nan_to_num(numbers).clip(-1e6, 1e6)), count)
    months, days = (0, 7 * part) if period[1] == "w" else (part * 12 / count, 0)
    first = np.datetime64("1960-01") + (12 * years + months).astype("timedelta64[M]")
    return np.where(np.isnan(numbers), np.nan, (first.astype("datetime64[D]").astype(float) + days) * _DAY)
