//! Locks that a forked child never finds held.
//!
//! A thread that holds any lock of this library, or sets up a shared value, also holds a share of
//! one gate, and a fork takes the whole gate. Such a thread may be waiting for the emulator, so the
//! gate is taken before the emulator's own locks. Posting and polling do not touch it.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

static GATE: RwLock<()> = RwLock::new(());

enum Hold {
    Share { _guard: RwLockReadGuard<'static, ()> },
    Whole { _guard: RwLockWriteGuard<'static, ()> },
}

// Neither has a destructor, so both work while a thread or the process ends.
thread_local! {
    /// How often this thread has entered and not left.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static HOLD: Cell<ManuallyDrop<Option<Hold>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

/// Only the outermost entry takes the gate: a second share would wait behind a waiting fork.
fn enter(take: impl FnOnce() -> Hold) {
    if DEPTH.replace(DEPTH.get() + 1) == 0 {
        HOLD.set(ManuallyDrop::new(Some(take())));
    }
}

extern "C" fn leave() {
    if DEPTH.get() == 1 {
        drop(ManuallyDrop::into_inner(HOLD.take()));
    }
    DEPTH.set(DEPTH.get() - 1);
}

extern "C" fn before_fork() {
    enter(|| Hold::Whole { _guard: GATE.write().unwrap_or_else(PoisonError::into_inner) });
}

/// Run as the library loads. No first call can then meet a fork half way, and the program's own
/// hooks run before these, so it may hold its locks around calls.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = install_hooks;

/// Has each fork take the gate.
extern "C" fn install_hooks() {
    // The last hook to be added runs first. The gate comes before the emulator's locks, and both
    // before those of a replaced `malloc`, which adds its hooks at its first use.
    drop(std::hint::black_box(Box::new(0u8)));
    softverbs_sim::install_fork_hooks();
    // SAFETY: the hooks take no argument and do not unwind, and the library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(leave), Some(leave)) };
}

/// Keeps other threads from forking. It belongs to the thread that made it.
pub struct NoFork(PhantomData<*const ()>);

impl NoFork {
    pub fn new() -> Self {
        enter(|| Hold::Share { _guard: GATE.read().unwrap_or_else(PoisonError::into_inner) });
        Self(PhantomData)
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        leave();
    }
}

/// A locked mutex.
pub struct Locked<'a, T> {
    guard: MutexGuard<'a, T>,
    /// Last, so that it outlasts the guard.
    _no_fork: NoFork,
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// Locks a mutex. A panic that poisoned it was already reported as a failed call.
pub fn lock<T>(mutex: &Mutex<T>) -> Locked<'_, T> {
    let _no_fork = NoFork::new();
    Locked { guard: mutex.lock().unwrap_or_else(PoisonError::into_inner), _no_fork }
}

/// The value in `cell`, which the first use makes.
pub fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let _no_fork = NoFork::new();
        cell.get_or_init(make)
    })
}
