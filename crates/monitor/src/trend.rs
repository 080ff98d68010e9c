//! Telling steady growth from garbage, noise and warm-up.
//!
//! Garbage only ever adds, so a figure is judged by its *floors*: the lowest sample in each twelfth of a window.

use tospace_protocol::Point;

/// Fewer rise by chance too often.
pub const FEWEST_SAMPLES: usize = 8;
const FLOORS: usize = 12;

/// Bytes in a second, and the seconds that this is taken over.
pub(crate) struct Rate {
    pub per_second: f64,
    pub seconds: f64,
}

struct Floors(Vec<Point>);

fn rate(from: &Point, to: &Point) -> f64 {
    (to.low - from.low) as f64 / (to.seconds - from.seconds)
}

fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}

impl Floors {
    /// Of two points or more.
    fn of(points: &[Point]) -> Self {
        let count = points.len().min(FLOORS);
        let parts = (0..count).map(|index| &points[index * points.len() / count..(index + 1) * points.len() / count]);
        Self(parts.filter_map(|part| part.iter().min_by_key(|point| point.low).copied()).collect())
    }

    fn ends(&self) -> [&Point; 2] {
        [&self.0[0], &self.0[self.0.len() - 1]]
    }

    /// By Theil and Sen's estimator, the median over all pairs.
    fn slope(&self) -> f64 {
        let pairs =
            self.0.iter().enumerate().flat_map(|(index, to)| self.0[..index].iter().map(move |from| rate(from, to)));
        quantile(pairs, 0.5)
    }

    /// The rates in the first, the middle and the last third.
    fn thirds(&self) -> [f64; 3] {
        let (last, third) = (self.0.len() - 1, (self.0.len() - 1) / 3);
        [(0, third), (third, last - third), (last - third, last)].map(|(from, to)| rate(&self.0[from], &self.0[to]))
    }

    /// The rate, if they rise by `least` or more, near a line, and in every third. Few must lie nearer.
    fn steady(&self, least: i64) -> Option<Rate> {
        let ([first, last], slope) = (self.ends(), self.slope());
        let offsets = self.0.iter().map(|point| point.low as f64 - slope * point.seconds);
        let (middle, seconds) = (quantile(offsets.clone(), 0.5), last.seconds - first.seconds);
        let scatter = offsets.map(|offset| (offset - middle).abs()).sum::<f64>() / self.0.len() as f64;
        let is_near = scatter * if self.0.len() < FLOORS { 20.0 } else { 10.0 } <= slope * seconds;
        let is_steady = slope * seconds >= least as f64 && is_near && self.thirds().iter().all(|&it| it >= slope / 4.0);
        is_steady.then_some(Rate { per_second: slope, seconds })
    }
}

/// The rate over the longest of these windows that shows steady growth:
/// - all the points, unless the rate has halved;
/// - the later half, which leaves out a warm-up, unless the rate is still falling as a logarithm's does;
/// - a later part of that, if the growth began there.
///
/// A part must also rise above what came before it, which a cache that is emptied now and then does not.
pub(crate) fn growth(points: &[Point], least: i64) -> Option<Rate> {
    let lengths = (0..).map(|halvings| (halvings, points.len() >> halvings));
    lengths.take_while(|&(_, length)| length >= FEWEST_SAMPLES).find_map(|(halvings, length)| {
        let (earlier, window) = points.split_at(points.len() - length);
        let floors = Floors::of(window);
        let (rate, [first, _, last]) = (floors.steady(least)?, floors.thirds());
        let is_higher = || {
            let usual_top = quantile(earlier.iter().map(|point| point.low as f64), 0.9);
            floors.ends()[1].low as f64 - usual_top >= rate.per_second * rate.seconds / 2.0
        };
        let is_new = || 2.0 * Floors::of(earlier).slope() < rate.per_second;
        let holds = match halvings {
            0 => last >= 0.5 * first,
            1 => last >= 0.7 * first && is_higher(),
            _ => last >= 0.7 * first && is_higher() && is_new(),
        };
        holds.then_some(rate)
    })
}

/// The mean rate from the first floor to the last, if that is higher by `least` or more.
pub(crate) fn rise(points: &[Point], least: i64) -> Option<Rate> {
    let floors = (points.len() > 1).then(|| Floors::of(points))?;
    let [first, last] = floors.ends();
    (last.low - first.low >= least)
        .then(|| Rate { per_second: rate(first, last), seconds: last.seconds - first.seconds })
}
