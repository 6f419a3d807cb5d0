//! Putting the terminal back after a command that had no chance to, such as an `ssh` that was killed in raw mode.

use rustix::process::getpgrp;
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr};
use std::io::stdin;

/// The modes of the terminal on standard input, if that is one.
pub struct TerminalModes(Option<Termios>);

impl TerminalModes {
    pub fn save() -> Self {
        // Any other modes belong to a neighbour in the pipeline, such as a pager, and may be outdated by the end.
        let is_ordinary = |modes: &Termios| modes.local_modes.contains(LocalModes::ICANON | LocalModes::ECHO);
        Self(tcgetattr(stdin()).ok().filter(is_ordinary))
    }

    pub fn restore(&self) {
        if let Some(modes) = self.0.as_ref().filter(|_| is_in_foreground()) {
            _ = tcsetattr(stdin(), OptionalActions::Now, modes);
        }
    }
}

/// In the background the modes are another program's, and a process that sets them is suspended.
fn is_in_foreground() -> bool {
    tcgetpgrp(stdin()) == Ok(getpgrp())
}
