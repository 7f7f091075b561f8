"""A real PostgreSQL, in a temporary folder and on a loopback port."""

import contextlib
import glob
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psycopg
from psycopg.types.string import TextLoader

from otel_agent.base.compression import zstd
from support.flushing import flush
from support.processes import eventually, free_ports, missing_service
from support.store import Store

PASSWORD = "canary-password"
_PGBOUNCER_INI = """\
[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
logfile = pgbouncer.log
"""


class PostgresStore(Store):
    """A store in PostgreSQL, with the methods of a SQLite one."""

    def __init__(self, address):
        self.address = address

    def connect(self):
        return psycopg.connect(self.address, autocommit=True)

    def query(self, sql, *parameters):
        flush()
        if parameters:
            sql = sql.replace("?", "%s")
        with self.connect() as connection:
            connection.adapters.register_loader("json", TextLoader)
            cursor = connection.execute(sql, parameters or None)
            if not cursor.description:
                return []
            names = [column.name for column in cursor.description]
            return [SimpleNamespace(**dict(zip(names, row, strict=True))) for row in cursor]

    def dump(self):
        tables = self.query(
            "SELECT tablename FROM pg_tables WHERE schemaname = current_schema() ORDER BY 1"
        )
        rows = []
        for table in tables:
            rows += self.query(f"SELECT * FROM {table.tablename} ORDER BY 1")
        return [str(row) for row in rows]

    def every_byte(self):
        unpacked = [zstd.decompress(row.zstd) for row in self.query("SELECT zstd FROM bodies")]
        return b"\n".join([*(row.encode() for row in self.dump()), *unpacked])


class Postgres:
    """A PostgreSQL server, which tests can stop, start, and get new stores from."""

    _numbers = itertools.count(1)

    def __init__(self, programs, folder):
        self._programs = programs
        self._folder = folder
        (self._port,) = free_ports(1)
        self._url = f"postgresql://agent:{PASSWORD}@127.0.0.1:{self._port}"
        self._user = None
        if os.geteuid() == 0:  # it refuses to run as root
            self._user = "nobody"
            shutil.chown(folder, self._user)
        self._run("initdb", "-U", "agent", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", "data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL
        )

    def start(self):
        self._run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {self._port} -k '' -F", "start")

    def stop(self):
        self._run("pg_ctl", "-m", "immediate", "stop")

    @contextlib.contextmanager
    def pooler(self):
        """Run PgBouncer in transaction mode. Yield a function that routes an address through it."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if not program:
            missing_service("pgbouncer is not on PATH")
        (port,) = free_ports(1)
        folder = Path(self._folder)
        (folder / "users").write_text('"agent" ""')
        configuration = _PGBOUNCER_INI.format(server_port=self._port, port=port)
        (folder / "pgbouncer.ini").write_text(configuration)
        log = folder / "pgbouncer.log"
        log.unlink(missing_ok=True)
        with subprocess.Popen(
            [program, "--quiet", "pgbouncer.ini"], user=self._user, cwd=folder
        ) as process:
            try:
                eventually(lambda: log.exists() and "process up" in log.read_text())
                yield lambda address: address.replace(f":{self._port}/", f":{port}/")
            finally:
                process.kill()

    def new_database(self, dump=""):
        """Return a store in a new database, which a dump needs since it names its schema."""
        name = f"test{next(self._numbers)}"
        PostgresStore(f"{self._url}/postgres").query(f"CREATE DATABASE {name}")
        store = PostgresStore(f"{self._url}/{name}")
        with store.connect() as connection:
            connection.execute(dump)
        return store

    def dump(self, store, *options):
        """Return a store as plain SQL, without comments and psql's own commands."""
        command = [self._programs / "pg_dump", "--inserts", "--no-owner", *options, store.address]
        done = subprocess.run(command, check=True, capture_output=True, encoding="utf-8")
        lines = done.stdout.splitlines(keepends=True)
        return "".join(line for line in lines if line.strip() and not line.startswith(("--", "\\")))

    def new_store(self):
        """Return an empty store in a new schema."""
        url = f"{self._url}/postgres"
        schema = f"test{next(self._numbers)}"
        with psycopg.connect(url) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return PostgresStore(f"{url}?options=-csearch_path%3D{schema}")


@contextlib.contextmanager
def running_postgres():
    """Run a new server during the block."""
    debians = glob.glob("/usr/lib/postgresql/*/bin/initdb")
    initdb = max(debians, default=None) or shutil.which("initdb")
    if not initdb:
        missing_service("PostgreSQL's initdb is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(initdb).parent, folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()
