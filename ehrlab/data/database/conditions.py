"""Translate a condition in the formula language to an SQL expression, in which every constant is a bound value."""

import ast
import datetime
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from ehrlab.core.errors import InputError
from ehrlab.data.database.catalog import ISO_DATE_GLOB, Catalog, CatalogTable, ColumnKind
from ehrlab.data.raw_table import BOOLEAN_TOKENS
from ehrlab.formulas.parser import Formula, list_members, parse_formula

type Condition = sa.ColumnElement[bool]

_COMPARISONS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MIRRORED_OPERATORS: dict[type[ast.AST], type[ast.AST]] = {
    ast.Lt: ast.Gt,
    ast.LtE: ast.GtE,
    ast.Gt: ast.Lt,
    ast.GtE: ast.LtE,
}
_EXPECTED_CONSTANTS = {"number": "a number", "date": "a date such as '2024-01-31'", "yes/no": "'yes' or 'no'"}
_SUPPORTED_SYNTAX = (
    "a selection compares a column with constants, and may use and, or, not, in, is_missing, starts_with and "
    "descends_from. Apply any other condition as a filter, after the extract."
)


def translate_condition(text: str, table: CatalogTable, catalog: Catalog) -> Condition:
    """As in a row filter, text is compared in any letter case, and a row whose condition is missing is not selected."""
    formula = parse_formula(text, subject=f'The condition on "{table.label}"')
    return _Translator(formula, table, catalog).translate_node(formula.tree)


@dataclass(frozen=True)
class _Translator:
    formula: Formula
    table: CatalogTable
    catalog: Catalog

    def translate_node(self, node: ast.expr) -> Condition:
        match node:
            case ast.BoolOp(op=boolean_operator, values=operands):
                combine = sa.and_ if isinstance(boolean_operator, ast.And) else sa.or_
                return combine(*map(self.translate_node, operands))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return sa.not_(self.translate_node(operand))
            case ast.Compare(left=left, ops=[ast.In() | ast.NotIn() as membership], comparators=[members]):
                is_member = self._build_membership(left, list_members(members))
                return is_member if isinstance(membership, ast.In) else sa.not_(is_member)
            case ast.Compare(left=left, ops=operators, comparators=others):
                pairs = zip(operators, pairwise([left, *others]), strict=True)
                return sa.and_(*(self._build_comparison(type(each), *operands) for each, operands in pairs))
            case ast.Call(func=ast.Name(id="is_missing"), args=[operand], keywords=[]):
                return self._resolve_column(operand)[0].is_(None)
            case ast.Call(func=ast.Name(id="starts_with"), args=[operand, *prefixes], keywords=[]) if prefixes:
                column = self._resolve_column(operand, as_text=True)[0]
                texts = (str(self._read_constant(prefix)).strip() for prefix in prefixes)
                return sa.or_(*(column.istartswith(text, autoescape=True) for text in texts))
            case ast.Call(func=ast.Name(id="descends_from"), args=[operand, *concepts], keywords=[]) if concepts:
                return self._build_descent(operand, concepts)
        raise self.formula.make_error(node, _SUPPORTED_SYNTAX)

    def _resolve_column(self, node: ast.expr, *, as_text: bool = False) -> tuple[sa.ColumnElement[Any], ColumnKind]:
        """Return the column that ``node`` names, with NULL in place of empty text, and its kind."""
        if (name := self.formula.get_name(node)) is None:
            raise self.formula.make_error(node, _SUPPORTED_SYNTAX)
        column = self.table.get_column(name)
        if (kind := self.table.kinds[column.name]) == "text" or as_text:
            return sa.func.nullif(sa.func.lower(sa.func.trim(sa.cast(column, sa.String))), "", type_=sa.String), "text"
        if self.catalog.dialect_name == "sqlite":  # any column may hold text, which sorts after every number
            is_valid = sa.func.typeof(column) != "text" if kind != "date" else column.op("GLOB")(ISO_DATE_GLOB)
            # A time zone is cut off, because datetime() would convert the time to UTC, and so change its day.
            value = (
                sa.func.datetime(sa.func.substr(column, 1, len("2024-01-31 12:00:00"))) if kind == "date" else column
            )
            return sa.case((is_valid, value)), kind
        column_type = self.table.types[column.name]
        if self.catalog.dialect_name == "postgresql" and isinstance(column_type, sa.Numeric | sa.Float):
            # Widened to a double, the real 5.7 is below 5.7. NaN would exceed every number.
            number = sa.cast(sa.cast(column, sa.String), sa.Numeric) if isinstance(column_type, sa.REAL) else column
            return sa.func.nullif(number, sa.literal_column("'NaN'")), kind
        return column, kind

    def _read_constant(self, node: ast.expr) -> str | float:
        with suppress(ValueError, TypeError):
            if isinstance(constant := ast.literal_eval(node), str | int | float) and "\0" not in str(constant):
                return constant
        raise self.formula.make_error(node, _SUPPORTED_SYNTAX)

    def _convert_constant(self, node: ast.expr, kind: ColumnKind) -> Any:
        text = str(self._read_constant(node)).strip()
        with suppress(ValueError, KeyError):
            match kind:
                case "text":
                    return text
                case "yes/no":
                    return bool((BOOLEAN_TOKENS | {"1": 1.0, "0": 0.0})[text.lower()])
                case "date" if "-" in text:
                    is_whole_day = len(text) <= len("2024-01-31")
                    return (datetime.date if is_whole_day else datetime.datetime).fromisoformat(text)
                case "number" if math.isfinite(number := float(text)):
                    return int(text) if text.lstrip("-").isdecimal() and abs(number) < 2**63 else number
        raise self.formula.make_error(node, f"{self.formula.get_source(node)} must be {_EXPECTED_CONSTANTS[kind]}.")

    def _bind_value(self, value: Any) -> sa.ColumnElement[Any]:
        if isinstance(value, datetime.date) and self.catalog.dialect_name == "sqlite":
            return sa.func.datetime(value.isoformat())
        return sa.func.lower(sa.literal(value)) if isinstance(value, str) else sa.literal(value)

    def _build_membership(self, operand: ast.expr, members: list[ast.expr]) -> Condition:
        column, kind = self._resolve_column(operand)
        if kind == "date":
            return sa.or_(sa.false(), *(self._build_comparison(ast.Eq, operand, member) for member in members))
        return column.in_([self._bind_value(self._convert_constant(member, kind)) for member in members])

    def _build_comparison(self, operator_type: type[ast.AST], left: ast.expr, right: ast.expr) -> Condition:
        if self.formula.get_name(left) is None:
            operator_type, left, right = _MIRRORED_OPERATORS.get(operator_type, operator_type), right, left
        column, kind = self._resolve_column(left)
        if kind in ("text", "yes/no") and operator_type in _MIRRORED_OPERATORS:
            raise self.formula.make_error(left, f"the database stores this column as {kind}, which has no order.")
        value = self._convert_constant(right, kind)
        if type(value) is not datetime.date:
            return _COMPARISONS[operator_type](column, self._bind_value(value))
        is_before = column < self._bind_value(value)
        is_after = column >= self._bind_value(min(value, datetime.date(9999, 12, 30)) + datetime.timedelta(days=1))
        is_other_day = is_before | is_after
        by_operator: dict[type[ast.AST], Condition] = {
            **{ast.Lt: is_before, ast.GtE: ~is_before, ast.Gt: is_after, ast.LtE: ~is_after},
            **{ast.NotEq: is_other_day, ast.Eq: ~is_other_day},
        }
        return by_operator[operator_type]

    def _build_descent(self, operand: ast.expr, concepts: list[ast.expr]) -> Condition:
        """Select ``concepts`` themselves, and their descendants in OMOP's CONCEPT_ANCESTOR."""
        if (links := self.catalog.find_table("concept_ancestor")) is None or not self.catalog.has_rows(links):
            raise InputError(
                "descends_from needs the table CONCEPT_ANCESTOR, which is absent or empty in this database. List each "
                "concept instead."
            )
        concept_ids = [self._convert_constant(concept, "number") for concept in concepts]
        descendants = sa.select(links.get_column("descendant_concept_id")).where(
            links.get_column("ancestor_concept_id").in_(concept_ids)
        )
        return self._build_membership(operand, concepts) | self._resolve_column(operand)[0].in_(descendants)
