//! Figures over time in bounded memory, which of them grow steadily, and how often to take them.

mod history;
mod pace;
#[cfg(test)]
mod tests;
mod trend;

pub use self::history::History;
pub use self::pace::Pace;
pub use self::trend::FEWEST_SAMPLES;
