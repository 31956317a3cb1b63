//! Arithmetic modulo the CRC-32 polynomial, in the CRC's own bit order: the top bit is x^0.

const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
const X: u32 = ONE >> 1;
/// The value x^-1. Modulo the polynomial P, x times (P - 1) / x is one.
const X_INVERSE: u32 = POLYNOMIAL << 1 | 1;

pub const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b * (a >> 31);
        a <<= 1;
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
    }
    product
}

/// Returns x^8n, the factor that a CRC gains when n more bytes follow. n may be negative.
const fn shift(bytes: isize) -> u32 {
    let mut base = if bytes < 0 { X_INVERSE } else { X };
    let (mut power, mut exponent) = (ONE, 8 * bytes.unsigned_abs());
    while exponent > 0 {
        if exponent & 1 == 1 {
            power = multiply(power, base);
        }
        (base, exponent) = (multiply(base, base), exponent >> 1);
    }
    power
}

/// Returns the [`shift`] of each multiple of `bytes`.
pub const fn shifts(bytes: isize) -> [u32; 256] {
    let (step, mut table, mut n) = (shift(bytes), [ONE; 256], 1);
    while n < table.len() {
        table[n] = multiply(table[n - 1], step);
        n += 1;
    }
    table
}

/// What each value of a field of `N` bytes adds to a CRC.
pub struct Field<const N: usize>([[u32; 256]; N]);

impl<const N: usize> Field<N> {
    /// Makes the tables of a field that starts this many bytes before where the CRC is taken.
    pub const fn before(bytes: isize) -> Self {
        let (mut tables, mut index) = ([[0; 256]; N], 0);
        while index < N {
            let (factor, mut byte) = (shift(bytes - index as isize), 0);
            while byte < 256 {
                tables[index][byte] = multiply(byte as u32, factor);
                byte += 1;
            }
            index += 1;
        }
        Self(tables)
    }

    #[inline]
    pub fn of(&self, value: [u8; N]) -> u32 {
        self.0.iter().zip(value).fold(0, |sum, (table, byte)| sum ^ table[usize::from(byte)])
    }
}
