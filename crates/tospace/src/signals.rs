//! Ctrl-C and its kin, as messages. Ctrl-Z is the tracer's business, since only it can let the target go first.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use tospace_protocol::Error;
use tospace_session::spawn;

use crate::files::cannot;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// End the work in hand.
    Interrupt,
    /// End it, and exit.
    Terminate,
    /// Nobody reads the output: exit quietly once the request in hand is answered.
    OutputClosed,
}

/// `timeout` and `sudo` deliver one signal twice. A second one counts only if it comes later than this.
const ECHO: Duration = Duration::from_millis(100);

static CHANNEL: LazyLock<(Sender<Signal>, Receiver<Signal>)> = LazyLock::new(unbounded);
static LISTENING: AtomicBool = AtomicBool::new(true);

/// Starts turning signals into messages. Handlers, unlike masks, are not inherited by a launched program.
pub fn listen() -> Result<(), Error> {
    // Under `nohup` a hangup is ignored, and must stay so.
    let hangup = std::io::IsTerminal::is_terminal(&std::io::stderr()).then_some(SIGHUP);
    let mut signals = Signals::new([SIGINT, SIGTERM].into_iter().chain(hangup)).map_err(cannot("catch signals"))?;
    let forward = move || {
        let mut last: Option<Instant> = None;
        for number in &mut signals {
            if last.replace(Instant::now()).is_some_and(|last| last.elapsed() < ECHO) {
                continue;
            }
            match LISTENING.load(SeqCst) {
                true => send(if number == SIGINT { Signal::Interrupt } else { Signal::Terminate }),
                false => drop(emulate_default_handler(number)),
            }
        }
    };
    spawn("signals", forward).map(drop)
}

/// Gives every signal its usual effect again.
pub fn stop_listening() {
    LISTENING.store(false, SeqCst);
}

pub fn received() -> &'static Receiver<Signal> {
    &CHANNEL.1
}

/// Acts as if the signal had come.
pub fn send(signal: Signal) {
    let _ = CHANNEL.0.send(signal);
}

/// Ends this process as SIGTERM would, which makes the shell put the terminal right.
pub fn die() {
    let _ = emulate_default_handler(SIGTERM);
}
