"""Convert text cells to category codes, in their natural order if they have one."""

import re

import numpy as np
import pandas as pd

from probekit.data.tables import Floats
from probekit.io.cells import MISSING_MARKERS

ZERO_WORDS = ("none", "control", "placebo", "vehicle", "untreated", "nil", "zero")

# Each scale ascends. Synonyms are joined by "/".
_SCALES = [
    [set(synonyms.split("/")) for synonyms in scale.split(",")]
    for scale in (
        "never,almost never/very rarely,rarely/seldom,occasionally,sometimes,often/frequently,"
        "usually/very often/most of the time,almost always,always",
        "never,yearly/annually,monthly,weekly,daily",
        "none/no/zero/control/placebo/absent,very low/minimal/trace,low/lo/mild/light/slight/weak,"
        "lower middle,medium/med/mid/middle/moderate/normal/average/intermediate,upper middle,"
        "high/hi/severe/heavy/strong,very high/very severe,extreme/critical",
        "terrible,very poor/very bad,poor/bad,below average,fair,average/ok/okay/neutral,"
        "above average,good,very good/great,excellent,outstanding",
        *(
            f"strongly {low}/very {low},{low},somewhat {low}/slightly {low},"
            f"neutral/undecided/neither/neither {high} nor {low},somewhat {high}/slightly {high},"
            f"{high},strongly {high}/very {high}"
            for low, high in (
                ("disagree", "agree"),
                ("dissatisfied", "satisfied"),
                ("unlikely", "likely"),
                ("unhappy", "happy"),
                ("unimportant", "important"),
            )
        ),
        "not at all,slightly/a little,somewhat,moderately,quite a bit,"
        "very/very much/a lot,extremely",
        "xs/tiny/very small,s/small,m/medium,l/large/big,xl/very large/huge,xxl",
        "none,primary/elementary,secondary/high school,some college,"
        "bachelor/bachelors/bachelor's/college/tertiary/university,master/masters/master's,"
        "phd/doctorate",
        "infant,child,teen/adolescent,young,adult,middle/middle aged,old/senior/elderly",
        "underweight,normal,overweight,obese",
        "cold,cool,mild,warm,hot",
        "negative,neutral,positive",
        "never,former,current",
        "zero/none,one/first,two/second,three/third,four/fourth,five/fifth,six,seven,eight,nine,ten",
        "0,i,ii,iii,iv,v,vi,vii,viii,ix,x",
        "---,--,-,±,+,++,+++,++++",
    )
]
_BOUND = r"-?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|inf)"
_RANGE = re.compile(
    rf"(?P<below><=?|≤|under|below|less than|up to)?(?P<above>>=?|≥|over|above|more than)?\s*"
    rf"[(\[]?\s*[$€£]?(?P<start>{_BOUND})\s*(?P<unit>[a-zμ%]*)\s*"
    rf"(?:(?:[-–—,;]|to|\.\.)\s*[$€£]?(?P<end>{_BOUND})\s*(?P<end_unit>[a-zμ%]*)\s*[)\]]?)?\s*"
    r"(?P<open>\+|(?:or|and) (?:more|over|older|above))?\s*(?:years?)?"
)
_GENOTYPE = r"(?i)(?:([a-z])[/|]?\1)+"


def normalize_labels(text: pd.Series) -> pd.Series:
    """Return the labels with missing cells as NA, lowercased unless case distinguishes them."""
    text = text.str.normalize("NFKC").str.replace(r"\s+", " ", regex=True)
    text = text.str.replace(r"^([^.]*[^\d.])\.$", r"\1", regex=True)  # a trailing period
    labels = set(text.unique()) - {""}
    markers = set(MISSING_MARKERS)
    if any(re.fullmatch(r"\++", label) for label in labels):
        markers -= {"-", "--", "–"}
    if len(labels) > 2 and all(re.fullmatch("[A-Z]{2}", label) for label in labels):
        markers.remove("na")  # a region code
    lowercase = text.str.lower()
    labels = {label for label in labels if label.lower() not in markers}
    is_genotype = all(re.fullmatch(_GENOTYPE, label) for label in labels)
    is_allele = len({label.lower() for label in labels}) == 1 and len(min(labels)) == 1
    return (text if is_genotype or is_allele else lowercase).mask(lowercase.isin(markers))


def sort_levels(levels: list[str]) -> list[str] | None:
    """Return `levels` in ascending order if they are ranges or words of a known scale."""
    words = [re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", level.lower()) for level in levels]
    words = [re.sub(r"^(stage|grade|class|level) ", "", word) for word in words]
    for scale in _SCALES:
        ranks = [next((i for i, names in enumerate(scale) if w in names), None) for w in words]
        if None not in ranks and len(set(ranks)) == len(ranks):
            return [level for _, level in sorted(zip(ranks, levels, strict=True))]
    keys, units = [], set()
    for word in (level.lower().replace("−", "-") for level in levels):
        if word in ZERO_WORDS:
            keys.append((0.0, -1, 0.0))
        elif match := _RANGE.fullmatch(re.sub(r"(?<=\d),(?=\d{3}\b(?![.)\]]))", "", word)):
            side = bool(match["above"] or match["open"]) - bool(match["below"])
            keys.append((float(match["start"]), side, float(match["end"] or match["start"])))
            units |= {match["unit"], match["end_unit"]} - {"", None, "to"}
        else:
            return None
    if len({unit.removesuffix("s") for unit in units}) > 1:
        return None
    return [level for _, level in sorted(zip(keys, levels, strict=True))]


def encode_levels(labels: pd.Series, levels: list[str]) -> Floats:
    """Return each label's index in `levels`, with NaN for missing labels."""
    codes = pd.Index(levels).get_indexer(labels)
    return np.where(codes < 0, np.nan, codes)
