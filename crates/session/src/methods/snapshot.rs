//! `target.snapshot` and `target.releaseSnapshot`: many questions about one moment, while the target runs on.

use std::sync::Arc;

use tospace_protocol::{Done, Empty, Error, SnapshotTaken};
use tospace_target::Target;

use crate::attachment::Attachment;
use crate::request::{ClientSnapshot, Request};

pub fn take(request: &Request, _: Empty) -> Result<SnapshotTaken, Error> {
    release(request, Empty {})?;
    let pause = request.copy()?;
    let (state, capture, paused_ms) = (pause.state(), pause.capture(), pause.finish()?);
    // A core is one moment already.
    if state.snapshot.is_live() {
        let live = &state.attachment;
        let mut attachment = Attachment::new(state.modules.clone(), live.description.clone(), live.spelling);
        attachment.runtime = live.runtime.clone();
        request.peer.snapshot.replace(Some(ClientSnapshot { state, attachment: Arc::new(attachment) }));
    }
    Ok(SnapshotTaken { paused_ms, capture })
}

pub fn release(request: &Request, _: Empty) -> Result<Done, Error> {
    request.peer.snapshot.take();
    request.peer.own_pause.take();
    Ok(Done {})
}
