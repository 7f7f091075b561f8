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

import otel_agent
from otel_agent.base.compression import zstd
from support.processes import eventually, free_ports, missing_service
from support.store import Store

PASSWORD = "canary-password"


class PostgresStore(Store):
    def __init__(self, address):
        self.address = address

    def connect(self):
        return psycopg.connect(self.address, autocommit=True)

    def query(self, sql, *parameters):
        assert otel_agent.flush()
        with self.connect() as connection:
            connection.adapters.register_loader("json", TextLoader)
            cursor = connection.execute(
                sql.replace("?", "%s") if parameters else sql, parameters or None
            )
            names = [column.name for column in cursor.description or ()]
            return [
                SimpleNamespace(**dict(zip(names, row, strict=True)))
                for row in (cursor if names else ())
            ]

    def dump(self):
        tables = self.query(
            "SELECT tablename FROM pg_tables WHERE schemaname = current_schema() ORDER BY 1"
        )
        return [
            str(row)
            for table in tables
            for row in self.query(f"SELECT * FROM {table.tablename} ORDER BY 1")
        ]

    def every_byte(self):
        unpacked = [zstd.decompress(row.zstd) for row in self.query("SELECT zstd FROM bodies")]
        return b"\n".join([*(row.encode() for row in self.dump()), *unpacked])


class Postgres:
    _schemas = itertools.count(1)

    def __init__(self, programs, folder):
        self._programs, self._folder, (self._port,) = programs, folder, free_ports(1)
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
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
        """PgBouncer in transaction mode. It gives a function from a store's address to the one through it."""
        if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
            missing_service("pgbouncer is not on PATH")
        (port,), folder = free_ports(1), Path(self._folder)
        (folder / "users").write_text('"agent" ""')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\nlogfile = pgbouncer.log\n"
        )
        (log := folder / "pgbouncer.log").unlink(missing_ok=True)
        with subprocess.Popen(
            [program, "--quiet", "pgbouncer.ini"], user=self._user, cwd=folder
        ) as process:
            try:
                eventually(lambda: log.exists() and "process up" in log.read_text())
                yield lambda address: address.replace(f":{self._port}/", f":{port}/")
            finally:
                process.kill()

    def new_database(self, dump=""):
        """For a dump, which names its schema."""
        url, name = (
            f"postgresql://agent:{PASSWORD}@127.0.0.1:{self._port}",
            f"test{next(self._schemas)}",
        )
        PostgresStore(f"{url}/postgres").query(f"CREATE DATABASE {name}")
        store = PostgresStore(f"{url}/{name}")
        with store.connect() as connection:
            connection.execute(dump)
        return store

    def dump(self, store, *options):
        """As plain SQL, without comments and psql's own commands."""
        command = [self._programs / "pg_dump", "--inserts", "--no-owner", *options, store.address]
        lines = subprocess.run(
            command, check=True, capture_output=True, encoding="utf-8"
        ).stdout.splitlines(True)
        return "".join(line for line in lines if line.strip() and not line.startswith(("--", "\\")))

    def new_store(self):
        url, schema = (
            f"postgresql://agent:{PASSWORD}@127.0.0.1:{self._port}/postgres",
            f"test{next(self._schemas)}",
        )
        with psycopg.connect(url) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return PostgresStore(f"{url}?options=-csearch_path%3D{schema}")


@contextlib.contextmanager
def running_postgres():
    if not (
        initdb := max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
        or shutil.which("initdb")
    ):
        missing_service("PostgreSQL's initdb is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(initdb).parent, folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()
