"""The databases that the operator names in a file, and read-only connections to them.

A connection URL may hold a password, and a driver's message may quote the URL or patient data. Neither is ever put in
an error.
"""

import logging
import os
import re
import ssl
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

lazy import sqlalchemy as sa

from ehrlab.core.errors import InputError, format_quoted_list

DATABASES_VARIABLE = "EHRLAB_DATABASES"
_DEFAULT_DRIVERS = {"postgresql": "postgresql+pg8000", "postgres": "postgresql+pg8000"}
# By dialect, the statements that start a read-only transaction in which all tables show the same moment.
_READ_ONLY_STATEMENTS = {
    "postgresql": (
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
        "SET LOCAL DateStyle = ISO",
    ),
    "sqlite": ("PRAGMA query_only = ON", "BEGIN"),
    "mysql": ("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",),
    "mariadb": ("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",),
    "oracle": ("SET TRANSACTION READ ONLY",),
}
# By libpq's sslmode, the ``ssl_context`` of pg8000 for the modes that verify no certificate.
_UNVERIFIED_SSL_MODES = {"disable": False, "allow": None, "prefer": None, "require": True}
_VERIFIED_SSL_MODES = ("verify-ca", "verify-full")
# By the start of an SQLSTATE code.
_FAILURE_REASONS = {
    "28": "It refused the user name or the password",
    "3D": "The server has no database of that name",
    "42501": "The account may not read one of the tables",
    "42883": "Two columns that are compared, such as the patient ids of two tables, have different types",
    "57014": "The server cancelled the query, perhaps at its time limit",
}


@dataclass(frozen=True)
class Database:
    name: str
    url: str = field(repr=False)
    schemas: tuple[str | None, ...] = (None,)  # None is the account's default schema


def get_databases_path(option: Path | None) -> Path | None:
    """Return the file that ``--databases`` or else the environment variable names."""
    path = option or os.environ.get(DATABASES_VARIABLE)
    return Path(path).resolve() if path else None


def load_databases(path: Path) -> dict[str, Database]:
    """Read a TOML file with a table for each database, which has a ``url`` and optionally ``schemas``."""
    if find_spec("sqlalchemy") is None:
        raise InputError("Reading a database needs SQLAlchemy. Install it with: pip install 'ehrlab[database]'")
    try:
        entries = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"The databases file cannot be read: {error.strerror}. Check --databases.") from None
    except UnicodeError:
        raise InputError("The databases file is not UTF-8 text. Check --databases.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The databases file is not valid TOML, in line {error.lineno}. Correct it.") from None
    databases = {name: database for name, entry in entries.items() if (database := _parse_entry(name, entry))}
    if not databases or len(databases) < len(entries):
        raise InputError(
            'The databases file needs a section such as [hospital] for each database, with url = "…" and optionally '
            'schemas = ["…"], and no other key.'
        )
    return databases


def _parse_entry(name: str, entry: Any) -> Database | None:
    match entry:
        case {"url": str(url), **others} if not others:
            return Database(name, url)
        case {"url": str(url), "schemas": [*schemas], **others} if schemas and not others:
            return Database(name, url, tuple(map(str, schemas)))
    return None


def find_database(databases: dict[str, Database], name: str) -> Database:
    if name not in databases:  # the name is not repeated, since it may be a URL that was given by mistake
        raise InputError(f"The databases file has no section of that name. It has {format_quoted_list(databases)}.")
    return databases[name]


@contextmanager
def connect_read_only(database: Database) -> Iterator[sa.Connection]:
    """Yield a connection inside a transaction that is never committed. A database error becomes an ``InputError``."""
    connection = _open_connection(database)
    try:
        for statement in _READ_ONLY_STATEMENTS.get(connection.dialect.name, ()):
            connection.exec_driver_sql(statement)
        yield connection
    except (sa.exc.SQLAlchemyError, ConnectionError, TimeoutError) as error:
        is_dropped = isinstance(error, OSError) or getattr(error, "connection_invalidated", False)
        reason = _describe_failure(error, "The connection was lost" if is_dropped else "A query failed")
        raise InputError(f'The database "{database.name}" could not be read. {reason}. Nothing was saved.') from None
    finally:
        connection.invalidate()  # closes the socket without a rollback, which would fail on a dropped connection
        connection.close()


def _open_connection(database: Database) -> sa.Connection:
    # The pool logs a failed close with the driver's message.
    logging.getLogger("sqlalchemy.pool.impl.NullPool").disabled = True
    try:
        url = sa.make_url(database.url)
        if "@" in (url.host or ""):  # or the rest of the password would be looked up as a host name
            raise InputError(f'The password of the database "{database.name}" has an "@". Write it as %40 in the url.')
        url = url.set(drivername=_DEFAULT_DRIVERS.get(url.drivername, url.drivername))
        connect_args = {}
        if url.get_backend_name() == "sqlite":  # which would otherwise create a missing file
            # Unlike ``Path.as_uri``, this gives a Windows network path no host part, which SQLite rejects.
            uri = f"file:{quote(str(Path(url.database or '').resolve()))}"
            url = url.set(database=uri, query={"mode": "ro", "uri": "true"})
        elif url.get_driver_name() == "pg8000":
            connect_args["ssl_context"] = _build_ssl_context(url, database.name)
            url = url.difference_update_query(["sslmode", "sslrootcert"])
        return sa.create_engine(url, poolclass=sa.NullPool, hide_parameters=True, connect_args=connect_args).connect()
    except InputError:
        raise
    except ssl.SSLError:
        reason = "The encrypted connection failed. Check the server's certificate, and sslrootcert in its url"
    except ImportError as error:
        reason = f'Its driver is missing. Install the Python package "{error.name}"'
    except sa.exc.ArgumentError, ValueError:
        reason = "Its url is not an SQLAlchemy URL, such as postgresql://USER:PASSWORD@HOST/DATABASE"
    except TypeError:
        reason = 'Its url lacks a user name, or has an option after "?" that the driver does not know'
    except (sa.exc.SQLAlchemyError, OSError) as error:
        advice = "Check its url, and that the server is running and accepts its sslmode"
        reason = _describe_failure(error, f"It cannot be reached. {advice}")
    raise InputError(f'The database "{database.name}" could not be opened. {reason}.')


def _build_ssl_context(url: sa.URL, database_name: str) -> ssl.SSLContext | bool | None:
    """Translate libpq's ``sslmode`` and ``sslrootcert``, which administrators put in URLs and pg8000 does not know."""
    mode, certificate_path = str(url.query.get("sslmode", "prefer")), url.query.get("sslrootcert")
    if mode not in (modes := (*_UNVERIFIED_SSL_MODES, *_VERIFIED_SSL_MODES)):
        raise InputError(f'The sslmode of the database "{database_name}" must be one of {", ".join(modes)}.')
    if mode in _UNVERIFIED_SSL_MODES and not (mode == "require" and certificate_path):
        return _UNVERIFIED_SSL_MODES[mode]
    try:
        context = ssl.create_default_context(
            cafile=None if certificate_path in (None, "system") else str(certificate_path)
        )
    except OSError:
        raise InputError(f'The sslrootcert of the database "{database_name}" is not a readable certificate.') from None
    context.check_hostname = mode == "verify-full"
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # as in libpq, which accepts a root without a key usage
    return context


def _describe_failure(error: Exception, default_reason: str) -> str:
    cause = getattr(error, "orig", None) or error
    match cause.args:
        case ({"C": code}, *_):  # pg8000
            state = str(code)
        case _:
            state = str(getattr(cause, "sqlstate", ""))
    state = state if re.fullmatch(r"[0-9A-Z]{5}", state) else ""
    reason = next((text for prefix, text in _FAILURE_REASONS.items() if state.startswith(prefix)), default_reason)
    return f"{reason} ({f'SQLSTATE {state}' if state else type(cause).__name__})"
