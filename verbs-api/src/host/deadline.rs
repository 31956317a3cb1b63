//! A timeout that spans several waits.

use std::time::Duration;

use crate::raw::{Provider, Waitable};
use crate::{Error, ErrorKind, Result};

/// The end of a timeout on a provider's clock. It starts at first use, so a call that need not wait
/// reads no clock.
#[derive(Clone, Copy)]
pub(crate) struct Deadline<'a> {
    provider: &'a dyn Provider,
    timeout: Option<Duration>,
    start: Option<Duration>,
}

impl<'a> Deadline<'a> {
    pub fn new(provider: &'a dyn Provider, timeout: Option<Duration>) -> Self {
        Self { provider, timeout, start: None }
    }

    /// The time that is left; `None` is for ever.
    pub fn left(&mut self) -> Option<Duration> {
        let timeout = self.timeout?;
        let now = self.provider.now();
        Some(timeout.saturating_sub(now.saturating_sub(*self.start.get_or_insert(now))))
    }

    /// Blocks until one of `on` is ready or the time is up, after which the caller looks again.
    /// If the time was up already it fails, naming the `awaited` thing.
    pub fn wait(&mut self, on: &[&dyn Waitable], awaited: &str) -> Result<()> {
        match self.left() {
            Some(Duration::ZERO) => Err(self.expired(awaited)),
            left => self.provider.wait(on, left).map(drop),
        }
    }

    /// Calls `take` until it gives something, sleeping while `on` is not ready.
    pub fn until<T>(
        &mut self,
        on: &dyn Waitable,
        awaited: &str,
        mut take: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            match take()? {
                Some(found) => return Ok(found),
                None => self.wait(&[on], awaited)?,
            }
        }
    }

    pub fn is_over(&mut self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    fn expired(&self, awaited: &str) -> Error {
        let timeout = self.timeout.unwrap_or_default();
        Error::new(ErrorKind::TimedOut, format!("waited {timeout:?} for {awaited}"))
    }
}
