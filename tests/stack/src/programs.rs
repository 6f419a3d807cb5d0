//! Running kubectl, helm and the like against a stack.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::Stack;
use crate::wait::{TIME_LIMIT, within};

/// How a program ended and what it printed.
#[derive(Clone, Debug)]
pub struct Output {
    /// The exit code, or 128 plus the number of the signal, as in a shell.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Stack {
    /// Returns a command that talks to this stack, keeps its caches in the stack's folder and ends with the stack.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        // These variables could point the program at the user's own cluster or database.
        for (name, _) in std::env::vars_os() {
            let theirs = |prefix: &&str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
            let prefixes = ["SANDPOOL_", "DATABASE_URL", "KUBERNETES_", "HELM_"];
            if prefixes.iter().any(theirs) {
                command.env_remove(name);
            }
        }
        command
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBERC", "off")
            .env("KUBECACHEDIR", self.dir.join("kubectl"))
            .env("HELM_CACHE_HOME", self.dir.join("helm/cache"))
            .env("HELM_CONFIG_HOME", self.dir.join("helm/config"))
            .env("HELM_DATA_HOME", self.dir.join("helm/data"))
            .stdin(Stdio::null())
            .process_group(self.scratch.program_group())
            .kill_on_drop(true);
        command
    }

    /// Runs a program to its end, for at most 90 s.
    pub async fn run(&self, program: impl AsRef<OsStr>, args: &[&str], stdin: &str) -> Output {
        let what = format!("{} {}", program.as_ref().display(), args.join(" "));
        let mut child = self
            .command(program)
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {what}: {error}"));
        let mut pipe = child.stdin.take().expect("stdin is piped");
        // A program may exit without reading its input, so a failed write is no error.
        let feed = async move { pipe.write_all(stdin.as_bytes()).await };
        let both = async { tokio::join!(feed, child.wait_with_output()).1 };
        let output = within(TIME_LIMIT, &what, both).await;
        let output = output.unwrap_or_else(|error| panic!("{what}: {error}"));
        let signal = output.status.signal().unwrap_or_default();
        Output {
            code: output.status.code().unwrap_or(128 + signal),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Runs the program under test.
    pub async fn sandpool(&self, args: &[&str]) -> Output {
        self.run(&self.binary, args, "").await
    }

    /// Runs kubectl, which must succeed, and returns what it printed.
    pub async fn kubectl(&self, args: &[&str]) -> String {
        let output = self.run("kubectl", args, "").await;
        assert!(output.code == 0, "kubectl {args:?}: {}", output.stderr);
        output.stdout
    }

    /// Runs `kubectl apply`, and returns its stdout or, if it fails, its stderr.
    pub async fn apply(&self, yaml: &str) -> Result<String, String> {
        let output = self.run("kubectl", &["apply", "-f", "-"], yaml).await;
        match output.code {
            0 => Ok(output.stdout),
            _ => Err(output.stderr),
        }
    }
}

impl Stack {
    pub async fn back_up_database(&self) -> String {
        self.run("pg_dump", &[&self.database_url], "").await.stdout
    }

    /// Replaces all that is in the database. No controller may be running.
    pub async fn restore_database(&self, backup: &str) {
        let script = format!("DROP SCHEMA sandpool, public CASCADE; CREATE SCHEMA public;\n{backup}");
        let output = self.run("psql", &["-v", "ON_ERROR_STOP=1", &self.database_url], &script).await;
        assert_eq!(output.code, 0, "{}", output.stderr);
    }
}
