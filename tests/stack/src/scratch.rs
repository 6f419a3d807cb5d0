//! A folder and two process groups that vanish with their owner, however it dies.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// A script that cleans up when its input closes, which the kernel sees to even after SIGKILL.
///
/// PostgreSQL gets SIGQUIT first: its backends leave the process group, and only the
/// postmaster can end them and free their shared memory. If it fails to, line 7 of its
/// lock file names the segment.
const WATCHDOG: &str = r#"
trap '' HUP INT TERM
dir=$1 programs=$2 database=$3 lock=$1/postgres/data/postmaster.pid
read -r _
kill -KILL "-$programs"
kill -QUIT "-$database"
kill -CONT "-$database"
for _ in $(seq 500); do [ -e "$lock" ] || break; sleep 0.02; done
kill -KILL "-$database"
segment=$(awk 'NR == 7 { print $2 }' "$lock")
[ -z "$segment" ] || ipcrm -m "$segment"
for _ in $(seq 50); do rm -rf "$dir" && break; sleep 0.1; done
"#;

/// A script that keeps a process group's id in use while its other members come and go.
const GROUP_LEADER: &str = "trap '' HUP QUIT; read -r _";

/// The user and group that PostgreSQL runs as when we are root, which it refuses to be.
pub(crate) fn unprivileged_id() -> Option<u32> {
    const NOBODY: u32 = 65534;
    rustix::process::geteuid().is_root().then_some(NOBODY)
}

pub(crate) struct Scratch {
    pub dir: PathBuf,
    watchdog: Child,
    programs: Child,
    database: Child,
}

impl Scratch {
    pub fn new() -> Self {
        let name = format!("sandpool-{}", &secret()[..12]);
        let dir = std::env::temp_dir().join(name);
        let spawn = |shell: &mut Command| shell.spawn().expect("cannot start sh");
        let programs = spawn(&mut shell(GROUP_LEADER));
        let database = spawn(&mut shell(GROUP_LEADER));
        DirBuilder::new()
            .mode(0o700)
            .create(&dir)
            .unwrap_or_else(|error| panic!("cannot create {}: {error}", dir.display()));
        let groups = [programs.id(), database.id()].map(|id| id.to_string());
        let watchdog = spawn(shell(WATCHDOG).arg(&dir).args(groups));
        let scratch = Self { dir, watchdog, programs, database };
        if let Some(id) = unprivileged_id() {
            chown(&scratch.dir, None, Some(id))
                .and_then(|()| fs::set_permissions(&scratch.dir, PermissionsExt::from_mode(0o710)))
                .expect("cannot let `nobody` into the stack's folder");
        }
        scratch
    }

    /// The process group for everything but PostgreSQL.
    pub fn program_group(&self) -> i32 {
        self.programs.id().cast_signed()
    }

    pub fn database_group(&self) -> i32 {
        self.database.id().cast_signed()
    }

    /// Writes a file that only its owner can read.
    pub fn write(&self, name: impl AsRef<Path>, text: &str) -> PathBuf {
        let path = self.dir.join(name);
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).mode(0o600);
        options
            .open(&path)
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
        path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // `wait` closes the child's input first, which is what tells each of these shells to finish.
        for child in [&mut self.watchdog, &mut self.programs, &mut self.database] {
            let _ = child.wait();
        }
    }
}

/// A random password or token.
pub(crate) fn secret() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// A shell in a process group of its own, out of reach of Ctrl-C.
fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script, "sh"]).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}
