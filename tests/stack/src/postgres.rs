//! PostgreSQL, and its outages.

use std::net::SocketAddr;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgSslMode};
use sqlx::{Connection, PgConnection, PgPool};
use tokio::sync::OnceCell;

use crate::process::Process;
use crate::scratch::{Scratch, secret, unprivileged_id};
use crate::tls::Identity;
use crate::wait::{TIME_LIMIT, within};
use crate::{Stack, Writes};

pub(crate) struct Postgres {
    pub url: String,
    process: Process,
}

/// A data folder as `initdb` leaves it. Copying it takes a tenth of the time of making another.
struct Template {
    password: String,
    scratch: Scratch,
}

static TEMPLATE: OnceCell<Template> = OnceCell::const_new();

impl Template {
    async fn make() -> Self {
        let (scratch, password) = (Scratch::new(), secret());
        make_home(&scratch);
        give_to_postgres(&scratch.write("postgres/password", &password));
        let options = [
            "--pgdata=data",
            "--username=sandpool",
            "--pwfile=password",
            // With SCRAM, each connection from an unoptimised build would be slow.
            "--auth=password",
            "--encoding=UTF8",
            "--no-sync",
            // If initdb is interrupted, the watchdog needs its lock file.
            "--no-clean",
        ];
        run(&scratch, "initdb", &options).await;
        Self { password, scratch }
    }
}

fn make_home(scratch: &Scratch) {
    let home = scratch.dir.join("postgres");
    std::fs::create_dir(&home).expect("cannot create PostgreSQL's folder");
    give_to_postgres(&home);
}

/// Starts a program as PostgreSQL's user, in its folder.
fn spawn(scratch: &Scratch, program: &str, args: &[&str]) -> Process {
    let mut command = Command::new(program);
    command.current_dir(scratch.dir.join("postgres")).env("LC_ALL", "C").args(args);
    if let Some(id) = unprivileged_id() {
        command.uid(id).gid(id);
    }
    Process::spawn(command, scratch.database_group(), scratch.dir.join("postgres.log"))
}

async fn run(scratch: &Scratch, program: &str, args: &[&str]) {
    let process = spawn(scratch, program, args);
    assert!(process.exited().await.success(), "{}", process.log());
}

impl Postgres {
    pub async fn start(scratch: &Scratch, addr: SocketAddr, writes: Writes) -> Self {
        let template = TEMPLATE.get_or_init(Template::make).await;
        make_home(scratch);
        let data = template.scratch.dir.join("postgres/data");
        run(scratch, "cp", &["-a", &data.to_string_lossy(), "data"]).await;
        let options = [
            "-Ddata",
            &format!("--listen_addresses={}", addr.ip()),
            &format!("--port={}", addr.port()),
            &format!("--fsync={}", writes == Writes::Synced),
            "--unix_socket_directories=",
            "--shared_preload_libraries=pg_stat_statements",
            // Shared memory is kept in the data folder rather than in /dev/shm, so that it goes with the folder.
            "--dynamic_shared_memory_type=mmap",
        ];
        let url = format!("postgres://sandpool:{}@{addr}/sandpool", template.password);
        let postgres = Self { url, process: spawn(scratch, "postgres", &options) };
        let maintenance = postgres.options().database("postgres");
        postgres.execute(&maintenance, "CREATE DATABASE sandpool").await;
        postgres
    }

    pub fn pool(&self) -> PgPool {
        let options = self.options().options([("statement_timeout", "90s")]);
        PgPoolOptions::new().acquire_timeout(Duration::from_secs(30)).connect_lazy_with(options)
    }

    fn options(&self) -> PgConnectOptions {
        self.url.parse().expect("the database URL is valid")
    }

    /// Runs `sql` as soon as the server accepts a connection with these options.
    async fn execute(&self, options: &PgConnectOptions, sql: &'static str) {
        let connect = async || PgConnection::connect_with(options).await.ok();
        let what = "PostgreSQL to accept a connection";
        let mut connection = self.process.until(what, connect).await;
        let work = async {
            sqlx::raw_sql(sql).execute(&mut connection).await?;
            connection.close().await
        };
        let outcome = within(TIME_LIMIT, sql, work).await;
        outcome.unwrap_or_else(|error| panic!("{sql}: {error}"));
    }
}

fn give_to_postgres(path: &Path) {
    let id = unprivileged_id();
    chown(path, id, id).expect("cannot give a file to PostgreSQL's user");
}

/// PgBouncer, with its stock settings but for the mode.
pub struct Pooler {
    pub url: String,
    _process: Process,
}

impl Stack {
    pub async fn pooler(&self, mode: &str) -> Pooler {
        let (addr, direct) = (self.free_addr(), self.postgres.options());
        let (host, port) = (direct.get_host(), direct.get_port());
        let password = self.database_url.split([':', '@']).nth(2).expect("the URL has a password");
        let users = self.scratch.write("postgres/users", &format!(r#""sandpool" "{password}""#));
        let settings = format!(
            "[databases]\n* = host={host} port={port}\n[pgbouncer]\npool_mode = {mode}\nauth_file = {}\n\
             listen_addr = {}\nlisten_port = {}\nunix_socket_dir =\n",
            users.display(),
            addr.ip(),
            addr.port()
        );
        let settings = self.scratch.write("postgres/pgbouncer.ini", &settings);
        [&users, &settings].into_iter().for_each(|file| give_to_postgres(file));
        let mut command = Command::new("pgbouncer");
        if let Some(id) = unprivileged_id() {
            command.uid(id).gid(id);
        }
        command.arg(settings);
        let process = Process::spawn(command, self.scratch.program_group(), self.dir.join("pgbouncer.log"));
        process.until("PgBouncer to listen", async || tokio::net::TcpStream::connect(addr).await.ok()).await;
        Pooler { url: self.database_url.replace(&format!("{host}:{port}"), &addr.to_string()), _process: process }
    }

    /// Stops PostgreSQL with no checkpoint, so that the next start is a crash recovery.
    pub async fn stop_postgres(&self) {
        self.postgres.process.signal(Signal::QUIT);
        self.postgres.process.exited().await;
    }

    /// Starts PostgreSQL again, on the same address and data.
    pub async fn start_postgres(&self) {
        self.stop_postgres().await;
        let postgres = &self.postgres;
        postgres.process.restart();
        postgres.execute(&postgres.options(), "SELECT 1").await;
    }

    /// Makes PostgreSQL offer TLS, and returns the file of the CA that verifies it.
    pub async fn enable_postgres_tls(&self) -> PathBuf {
        let identity = Identity::issue(self.network.ip).expect("cannot issue a certificate");
        let (scratch, postgres) = (&self.scratch, &self.postgres);
        give_to_postgres(&scratch.write("postgres/data/server.crt", &identity.certificate));
        give_to_postgres(&scratch.write("postgres/data/server.key", &identity.key));
        let ca = scratch.write("postgres-ca.crt", &identity.ca);
        let plain = postgres.options();
        postgres.execute(&plain, "ALTER SYSTEM SET ssl = on").await;
        postgres.process.signal(Signal::HUP);
        let verified = plain.ssl_mode(PgSslMode::VerifyFull).ssl_root_cert(&ca);
        postgres.execute(&verified, "SELECT 1").await;
        ca
    }
}
