//! Notifications, for people.

use nix::sys::signal::Signal;
use tospace_protocol::{Collected, Exited, Move, Notice, Stopped, Watch, WatchEnded};

use crate::context::{Context, Result};
use crate::names::Names;
use crate::text::{BAD, BOLD, Text, WARNING, counted, or_blank};

const MOST_UNREAD: usize = 64 << 20;

/// A notification, parsed once: one collection may move a million held objects.
pub enum Event {
    Collected(Collected),
    Stopped(Stopped),
    WatchEnded(WatchEnded),
    Exited(Exited),
}

impl Event {
    pub fn of(notice: &Notice) -> Option<Self> {
        let event = notice.get().map(Self::Collected).or_else(|| notice.get().map(Self::Stopped));
        event.or_else(|| notice.get().map(Self::WatchEnded)).or_else(|| notice.get().map(Self::Exited))
    }

    pub fn lay_out(&self, text: &mut Text, names: &Names) {
        match self {
            Self::Collected(collected @ Collected { gc, moved, .. }) => {
                let (before, after) = (format!("gc {gc}: "), format!("@{gc}"));
                for Move { handle, from, to } in moved {
                    text.line(format_args!("{before}{} moved {from} -> {to}{after}", names.label(handle)));
                }
                deaths(text, names, collected);
            }
            Self::Stopped(stopped) => {
                text.styled(BOLD, stop_cause(names, stopped));
                text.frames(stopped.frames.as_deref().unwrap_or_default());
            }
            Self::WatchEnded(WatchEnded { watch, status }) => {
                text.styled(WARNING, format_args!("no longer watching {}: it is {status}", watched(names, watch)));
            }
            Self::Exited(exited) => text.styled(BOLD, format_args!("the process {}", ending(exited))),
        }
    }
}

/// Prints a notification, and gives what it says.
pub fn show_notice(cx: &mut Context, notice: &Notice) -> Result<Option<Event>> {
    let event = Event::of(notice);
    if cx.json {
        cx.print_json(&notice.params)?;
    } else {
        // Moves take longer to print than to make, and what waits would fill the memory. Deaths are always printed.
        let (mut text, is_behind) = (Text::new(cx.screen.has_colour()), cx.unread_bytes() > MOST_UNREAD);
        match &event {
            Some(Event::Collected(collected)) if is_behind => {
                text.note(format_args!("the moves of gc {} went by too fast to print", collected.gc));
                deaths(&mut text, &cx.names, collected);
            }
            _ => event.iter().for_each(|event| event.lay_out(&mut text, &cx.names)),
        }
        cx.screen.print(text.finish())?;
    }
    Ok(event)
}

pub fn watched(names: &Names, watch: &Watch) -> String {
    format!(
        "{} of {}",
        watch.field.clone().unwrap_or_else(|| format!("{:+}", watch.offset)),
        names.label(&watch.handle)
    )
}

/// What a process did, to follow its name.
pub fn ending(exited: &Exited) -> String {
    match (exited.status, exited.signal) {
        _ if exited.exec == Some(true) => "replaced its program".into(),
        (_, Some(number)) => {
            format!(
                "was killed by {}",
                Signal::try_from(number).map_or_else(|_| format!("signal {number}"), |it| it.to_string())
            )
        }
        (status, _) => format!("exited{}", or_blank(status.map(|status| format!(" with status {status}")))),
    }
}

/// Why the target stopped.
pub fn stop_cause(names: &Names, stopped: &Stopped) -> String {
    match &stopped.watch {
        Some(watch) => format!("thread {} wrote {}", stopped.thread, watched(names, watch)),
        None => format!(
            "the collector is {}{}",
            or_blank(stopped.phase),
            or_blank(stopped.gc.map(|gc| format!(" (gc {gc})")))
        ),
    }
}

pub fn deaths(text: &mut Text, names: &Names, Collected { gc, died, lost, skipped, .. }: &Collected) {
    skipped
        .iter()
        .for_each(|&number| text.note(format_args!("{} went by too fast to print", counted(number, "collection"))));
    died.iter().for_each(|handle| text.styled(BAD, format_args!("gc {gc}: {} died", names.label(handle))));
    lost.iter().for_each(|handle| text.styled(WARNING, format_args!("gc {gc}: {} was lost", names.label(handle))));
}
