//! Opaque handles for a backend's objects.

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        ///
        /// The value is meaningful only to the context or connection manager that issued it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);
    )*};
}

handles! {
    /// A protection domain or a parent domain.
    PdHandle,
    /// A thread domain.
    TdHandle,
    /// A memory region.
    MrHandle,
    /// A memory window.
    MwHandle,
    /// A piece of device memory.
    DmHandle,
    /// A completion channel.
    CompChannelHandle,
    /// A completion queue.
    CqHandle,
    /// A queue pair.
    QpHandle,
    /// A shared receive queue.
    SrqHandle,
    /// An XRC domain.
    XrcdHandle,
    /// An address handle.
    AhHandle,
    /// A flow steering rule.
    FlowHandle,
    /// A CM event channel.
    CmChannelHandle,
    /// A CM id.
    CmIdHandle,
}
