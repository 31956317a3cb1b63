//! A timeout that spans several waits.

use std::time::Duration;

use super::{Mode, block};
use crate::raw::{Provider, Waitable};
use crate::{Error, ErrorKind, Result};

/// The end of a timeout on a provider's clock. It starts at first use, so a call that need not wait
/// reads no clock.
#[derive(Clone, Copy)]
pub(crate) struct Deadline<'a> {
    provider: &'a dyn Provider,
    mode: Mode,
    timeout: Option<Duration>,
    start: Option<Duration>,
}

impl Mode {
    /// A deadline whose waits are of this mode.
    pub fn deadline(self, provider: &dyn Provider, timeout: Option<Duration>) -> Deadline<'_> {
        Deadline { provider, mode: self, timeout, start: None }
    }
}

impl<'a> Deadline<'a> {
    pub fn new(provider: &'a dyn Provider, timeout: Option<Duration>) -> Self {
        Mode::Blocking.deadline(provider, timeout)
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The time that is left; `None` is for ever.
    pub fn left(&mut self) -> Option<Duration> {
        let timeout = self.timeout?;
        let now = self.provider.now();
        Some(timeout.saturating_sub(now.saturating_sub(*self.start.get_or_insert(now))))
    }

    /// Sleeps until one of `on` is ready or the time is up, after which the caller looks again.
    /// If the time was up already it fails, naming the `awaited` thing.
    pub async fn pause(&mut self, on: &[&dyn Waitable], awaited: &str) -> Result<()> {
        match (self.left(), self.mode) {
            (Some(Duration::ZERO), _) => Err(self.expired(awaited)),
            (left, Mode::Blocking) => self.provider.wait(on, left).map(drop),
            #[cfg(feature = "tokio")]
            (left, Mode::Tokio) => super::reactor::wait(on, left).await,
        }
    }

    /// Calls `take` until it gives something, sleeping while `on` is not ready.
    pub async fn find<T>(
        &mut self,
        on: &dyn Waitable,
        awaited: &str,
        mut take: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            if let Some(found) = take()? {
                return Ok(found);
            }
            self.pause(&[on], awaited).await?;
        }
    }

    /// [`pause`](Self::pause), for a blocking deadline.
    pub fn wait(&mut self, on: &[&dyn Waitable], awaited: &str) -> Result<()> {
        block(self.pause(on, awaited))
    }

    pub fn is_over(&mut self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    fn expired(&self, awaited: &str) -> Error {
        let timeout = self.timeout.unwrap_or_default();
        Error::new(ErrorKind::TimedOut, format!("waited {timeout:?} for {awaited}"))
    }
}
