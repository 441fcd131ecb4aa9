"""Map codes to names with a dictionary table, and build their display labels."""

from collections import Counter

import pandas as pd

from ehrlab.core.diagnostics import Diagnostics, DiagnosticType
from ehrlab.core.errors import InputError
from ehrlab.data import column_roles
from ehrlab.data.parsing.cell_lists import format_component_names, parse_component_name
from ehrlab.data.raw_table import RawColumn, RawTable, normalize_text
from ehrlab.settings.data import DataSettings, DictionaryFile

type CodeNames = pd.DataFrame  # domain ("" for any), code and name
AMBIGUOUS_NAMES = DiagnosticType(
    "ambiguous-code-names", "Left without a name, because the dictionary gives several: {codes:list}."
)
NAMED_CODES = DiagnosticType("named-codes", "The dictionary names {count:#} of {code_count:#code}.")


def build_code_names(code: RawColumn, name: RawColumn, domain: RawColumn | str = "") -> CodeNames:
    """Return the rows with a non-empty ``name`` as a ``CodeNames`` table."""
    domains = domain if isinstance(domain, str) else domain.row_texts
    names = pd.DataFrame({"domain": domains, "code": code.row_texts, "name": name.row_texts}, dtype=object)
    return names[names["name"] != ""]


def propose_dictionary_columns(table: RawTable) -> dict[str, str | None]:
    """Propose the columns of ``table`` for the roles "code" and "name"."""
    name = column_roles.find_role_column("name", table.column_names)
    other_columns = [other for other in table.column_names if other != name]
    code = column_roles.find_role_column("code", other_columns) or next(iter(other_columns), None)
    return {"code": code, "name": name or next((other for other in table.column_names if other != code), None)}


def read_dictionary(table: RawTable, settings: DictionaryFile) -> CodeNames:
    proposed = propose_dictionary_columns(table)
    code, name = (
        table.get_column(
            getattr(settings, role) or proposed[role] or role, role=f"the {role}s", setting=f"{role} in data.dictionary"
        )
        for role in ("code", "name")
    )
    if code.name == name.name:
        raise InputError(f"{code.location} cannot hold both the codes and their names. Choose two columns.")
    return build_code_names(code, name, table.find("domain") or "")


def add_code_labels(
    codes: pd.DataFrame, names: CodeNames | None, data: DataSettings, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Return ``codes`` with the columns name and label. If codes share a name, their labels include the code."""
    code_names = [""] * len(codes) if names is None else _lookup_names(codes, names, data, diagnostics)
    code_count_by_name = Counter(name for name, _ in set(zip(code_names, codes["code"], strict=True)))
    labels = [
        (code if not name else name if code_count_by_name[name] == 1 else f"{name} ({code})")
        + (f" [{unit}]" if unit else "")
        + (f" = {result}" if result else "")
        for name, code, unit, result in zip(code_names, codes["code"], codes["unit"], codes["result"], strict=True)
    ]
    return codes.assign(name=pd.Series(code_names, dtype=object), label=pd.Series(labels, dtype=object))


def get_names_by_code(codes: pd.DataFrame) -> dict[str, str]:
    """Map each named code in ``codes`` to its name."""
    return dict(codes[codes["name"] != ""][["code", "name"]].to_numpy().tolist())


def _lookup_names(codes: pd.DataFrame, names: CodeNames, data: DataSettings, diagnostics: Diagnostics) -> list[str]:
    """Return the name of each row of ``codes``, or "" if the dictionary has none or several."""

    def normalize_code(code: str) -> str:
        return normalize_text(code, match_case=data.match_case)

    # The two codes that a pair such as 120/80 was split into are named after the code of the pair.
    components = {code: component for code in set(codes["code"]) if (component := parse_component_name(code))}
    code_keys = set(map(normalize_code, [*codes["code"], *(parent for parent, _ in components.values())]))
    domains = set(map(normalize_text, codes["domain"]))
    names_by_key: dict[tuple[str, str], set[str]] = {}
    for domain, code, name in names.itertuples(index=False):
        if normalize_code(code) in code_keys:
            # An entry for one of the cohort's domains applies to that domain only. Other entries apply to all.
            domain_key = normalize_text(domain) if normalize_text(domain) in domains else ""
            names_by_key.setdefault((domain_key, normalize_code(code)), set()).add(" ".join(name.split()))

    def find_names(domain: str, code: str) -> set[str]:
        key = normalize_code(code)
        direct_names = names_by_key.get((normalize_text(domain), key)) or names_by_key.get(("", key), set())
        if direct_names or code not in components:
            return direct_names
        parent, component_index = components[code]
        return {format_component_names(name)[component_index] for name in find_names(domain, parent)}

    pairs = list(zip(codes["domain"], codes["code"], strict=True))
    candidate_names = [find_names(domain, code) for domain, code in pairs]
    if ambiguous_codes := sorted(
        {code for (_, code), name_set in zip(pairs, candidate_names, strict=True) if len(name_set) > 1}
    ):
        diagnostics.append(AMBIGUOUS_NAMES(codes=ambiguous_codes))
    name_set = {pair for pair, candidates in zip(pairs, candidate_names, strict=True) if len(candidates) == 1}
    diagnostics.append(NAMED_CODES(count=len(name_set), code_count=len(set(pairs))))
    return [next(iter(candidates)) if len(candidates) == 1 else "" for candidates in candidate_names]
