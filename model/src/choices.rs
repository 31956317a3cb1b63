//! Decoding random choices from bytes.
//!
//! A seed, proptest and a coverage-guided fuzzer all supply bytes, so one decoder serves all three.
//! Each step has its own block of bytes, so removing a step leaves the others unchanged. A zero
//! byte makes the simplest choice, so shrinking the bytes simplifies the step.

/// The bytes that decide one step, or the setup.
pub(crate) type Block = [u8; 48];

/// Decodes a machine's setup from a block.
pub(crate) trait Decode {
    fn decode(choices: &mut Choices<'_>) -> Self;
}

/// Decodes one step of a machine from a block, given the machine's setup.
pub(crate) trait DecodeFor<Setup> {
    fn decode(choices: &mut Choices<'_>, setup: &Setup) -> Self;
}

/// Reads choices from a block. Once the bytes run out, every choice is the simplest.
pub(crate) struct Choices<'a>(std::slice::Iter<'a, u8>);

impl<'a> Choices<'a> {
    pub fn new(block: &'a [u8]) -> Self {
        Self(block.iter())
    }

    pub fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    pub fn word(&mut self) -> u32 {
        u32::from_le_bytes([self.byte(), self.byte(), self.byte(), self.byte()])
    }

    /// Returns a number below `n`, which must be at most 256.
    pub fn below(&mut self, n: usize) -> usize {
        usize::from(self.byte()) * n / 256
    }

    pub fn one_in(&mut self, n: usize) -> bool {
        self.below(n) == n - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Returns `usual`, or once in `n` times one of `others`. It consumes one byte in either case.
    pub fn mostly<T: Copy>(&mut self, usual: T, n: usize, others: &[T]) -> T {
        match usize::from(self.byte()).checked_sub(256 - 256 / n) {
            Some(rest) => others[rest % others.len()],
            None => usual,
        }
    }

    /// Returns a starting PSN, which is often just below a point where PSNs wrap.
    pub fn psn(&mut self) -> u32 {
        let edge = self.pick(&[0x10, 0xff_ffff, 0xff_ffff, 0x7f_ffff]);
        edge - self.below(16) as u32
    }
}
