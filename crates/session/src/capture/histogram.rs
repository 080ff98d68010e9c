//! A histogram that is counted ahead, where the runtime has cells that cannot change while the target runs.

use tospace_heap::{CountAhead, Cycle};
use tospace_protocol::{At, CaptureMethod, Error, Grouping, Histogram};

use super::capturer::Capturer;
use super::{LARGE_REMAINDER, MAX_PASSES, Work};
use crate::pause::Pause;
use crate::request::Request;

/// After so many collections in the way, a pre-copy is quicker.
const MAX_RESTARTS: usize = 2;

impl Request<'_> {
    pub fn histogram(&self, by: Grouping) -> Result<At<Histogram>, Error> {
        let whole = |pause: Pause| {
            let counted = tospace_heap::histogram_by(&*pause.view, by, &self.job);
            pause.answer(counted)?.try_map(|counted| Ok(counted?))
        };
        let Some(mut capturer) = Capturer::new(self, Work::Cells)? else { return whole(self.pause_heap(None)?) };
        let (mut ahead, mut restarts) = (CountAhead::default(), 0);
        for pass in 0.. {
            let pause = self.pause_heap(None)?;
            if capturer.is_small(pause.view.used_bytes()) || !pause.ends_with_request() {
                return whole(capturer.label(pause, CaptureMethod::Pause, None));
            }
            let (view, cycle) = (pause.view.clone(), pause.cycle());
            let (is_continued, remainder) = ahead.remainder(&*view, cycle);
            restarts += usize::from(pass > 0 && !is_continued);
            let Some(remainder) = remainder.filter(|_| restarts < MAX_RESTARTS) else {
                capturer.resume(pause)?;
                break;
            };
            let is_little = remainder.stable_bytes() < LARGE_REMAINDER / 2 && remainder.bytes() < LARGE_REMAINDER;
            if !is_little && pass < MAX_PASSES {
                capturer.resume(pause)?;
                ahead.count_stable(&*view, remainder, &self.job)?;
                continue;
            }
            let counted = ahead.count_rest(&*view, remainder, &self.job);
            let counted = capturer.label(pause, CaptureMethod::CountAhead, None).answer(counted)?;
            capturer.set_paused_ms(counted.paused_ms);
            let mut histogram = counted.try_map(|counted| Ok::<_, Error>(ahead.tabulate(&*view, by, counted?)))?;
            if self.is_still_at(cycle, &mut histogram.paused_ms)? {
                return Ok(histogram);
            }
        }
        whole(capturer.run()?.into_heap(None)?)
    }

    /// Whether no collection has started since. If that takes a pause, its length is added to `paused_ms`.
    fn is_still_at(&self, cycle: Cycle, paused_ms: &mut f64) -> Result<bool, Error> {
        if let Some(now) = self.scope(|scope| Ok(scope.attached.cycle_while_running()))? {
            return Ok(now == cycle);
        }
        let pause = self.pause()?;
        let is_same = pause.cycle.as_ref().is_ok_and(|&now| now == cycle);
        *paused_ms += pause.finish()?;
        Ok(is_same)
    }
}
