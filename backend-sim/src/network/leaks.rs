//! Objects that outlive what they were made for.

use std::sync::atomic::Ordering;

use super::{Network, Shared};
use crate::sync::lock;

impl Network {
    /// What is alive on its hosts: a line for each device or CM that has any objects.
    ///
    /// A test that has dropped all it made asserts that this is empty. What is left then was
    /// forgotten, is in a cycle of `Arc`s, or belongs to a thread that still runs.
    pub fn leaks(&self) -> Vec<String> {
        self.0.leaks()
    }

    /// Has it warn of its [`leaks`](Self::leaks), through `tracing`, when its last handle is dropped.
    pub fn warn_of_leaks(&self, on: bool) {
        self.0.warns_of_leaks.store(on, Ordering::Relaxed);
    }
}

impl Shared {
    fn leaks(&self) -> Vec<String> {
        let nodes: Vec<_> = lock(&self.members).iter().filter_map(|it| it.node.upgrade()).collect();
        let mut lines = Vec::new();
        for node in nodes {
            node.inspect(|engine| {
                for device in &engine.devices {
                    let (name, address) = (&device.config().name, device.config().addresses[0]);
                    lines.extend(line(&format!("{name} at {address}"), device.live_objects()));
                }
                let host = engine.devices[0].config().addresses[0];
                lines.extend(line(&format!("the CM at {host}"), engine.cm.live_objects()));
            });
        }
        lines
    }
}

fn line(owner: &str, objects: impl Iterator<Item = (&'static str, usize)>) -> Option<String> {
    let plural = |count| if count == 1 { "" } else { "s" };
    let counts: Vec<_> = objects.map(|(noun, n)| format!("{n} {noun}{}", plural(n))).collect();
    (!counts.is_empty()).then(|| format!("{owner} still has {}", counts.join(", ")))
}

impl Drop for Shared {
    fn drop(&mut self) {
        if *self.warns_of_leaks.get_mut() {
            self.leaks().iter().for_each(|line| tracing::warn!("leaked: {line}"));
        }
    }
}
