//! Putting the terminal back after a command that had no chance to, such as an `ssh` that was killed in raw mode.

use rustix::process::getpgrp;
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr};
use std::io::stdout;

/// The modes of the terminal on standard output, if that is one. Behind a pipe there may be a pager, which has modes of its own.
pub struct TerminalModes(Option<Termios>);

impl TerminalModes {
    pub fn save() -> Self {
        // Any other modes belong to another program, and may be outdated by the end.
        let is_ordinary = |modes: &Termios| modes.local_modes.contains(LocalModes::ICANON | LocalModes::ECHO);
        Self(tcgetattr(stdout()).ok().filter(is_ordinary))
    }

    pub fn restore(&self) {
        if let Some(modes) = self.0.as_ref().filter(|_| is_in_foreground()) {
            _ = tcsetattr(stdout(), OptionalActions::Now, modes);
        }
    }
}

/// In the background the modes are another program's, and a process that sets them is suspended.
fn is_in_foreground() -> bool {
    tcgetpgrp(stdout()) == Ok(getpgrp())
}
