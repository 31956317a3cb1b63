//! A bounded channel that blocks in the provider, so that it works in simulated time.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Deadline, Host};
use crate::raw::Flag;
use crate::{Error, ErrorKind, Result};

/// The sending end of a [`Host::channel`]. It can be cloned.
pub struct Sender<T>(Arc<End<T>>);

/// The receiving end of a [`Host::channel`]. It can be cloned, and each value goes to one of the
/// receivers.
pub struct Receiver<T>(Arc<End<T>>);

/// One end of the channel, shared by its clones. Dropping either end closes the channel.
struct End<T>(Arc<Channel<T>>);

struct Channel<T> {
    host: Host,
    capacity: usize,
    state: Mutex<State<T>>,
    readable: Arc<dyn Flag>,
    writable: Arc<dyn Flag>,
}

struct State<T> {
    values: VecDeque<T>,
    closed: bool,
}

pub(super) fn bounded<T>(host: &Host, capacity: usize) -> Result<(Sender<T>, Receiver<T>)> {
    if capacity == 0 {
        let why = "a channel must hold at least one value";
        return Err(Error::new(ErrorKind::InvalidInput, why).in_verb("channel"));
    }
    let channel = Arc::new(Channel {
        host: host.clone(),
        capacity,
        state: Mutex::new(State { values: VecDeque::new(), closed: false }),
        readable: host.provider().flag("a value in a channel")?,
        writable: host.provider().flag("room in a channel")?,
    });
    channel.writable.set(true);
    Ok((Sender(Arc::new(End(channel.clone()))), Receiver(Arc::new(End(channel)))))
}

impl<T> Channel<T> {
    /// Runs `change` on the state, and updates the flags under the same lock.
    fn update<R>(&self, change: impl FnOnce(&mut State<T>) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.readable.set(state.closed || !state.values.is_empty());
        self.writable.set(state.closed || state.values.len() < self.capacity);
        result
    }
}

impl<T> Drop for End<T> {
    fn drop(&mut self) {
        self.0.update(|state| state.closed = true);
    }
}

impl<T> Sender<T> {
    /// Queues `value`, and blocks while the channel is full. Fails with `Disconnected` once every
    /// receiver has been dropped.
    pub fn send(&self, value: T) -> Result<()> {
        let (channel, mut value) = (&self.0.0, Some(value));
        loop {
            channel.update(|state| {
                if state.closed {
                    return Err(Error::new(ErrorKind::Disconnected, "the channel has no receiver"));
                }
                state.values.extend(value.take_if(|_| state.values.len() < channel.capacity));
                Ok(())
            })?;
            if value.is_none() {
                return Ok(());
            }
            channel.host.provider().wait(&[&*channel.writable], None)?;
        }
    }
}

impl<T> Receiver<T> {
    /// Waits for the next value and returns it. A `timeout` of `None` waits indefinitely.
    ///
    /// Fails with `TimedOut` if the timeout expires, and with `Disconnected` once the channel is
    /// empty and every sender has been dropped.
    pub fn recv(&self, timeout: impl Into<Option<Duration>>) -> Result<T> {
        let channel = &self.0.0;
        let mut deadline = Deadline::new(&**channel.host.provider(), timeout.into());
        loop {
            match channel.update(|state| (state.values.pop_front(), state.closed)) {
                (Some(value), _) => return Ok(value),
                (None, true) => {
                    return Err(Error::new(ErrorKind::Disconnected, "the channel has no sender"));
                }
                (None, false) => deadline.wait(&[&*channel.readable], "a value in a channel")?,
            }
        }
    }
}

macro_rules! end {
    ($($name:ident)*) => {$(
        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                Self(self.0.clone())
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("capacity", &self.0.0.capacity).finish()
            }
        }
    )*};
}

end!(Sender Receiver);
