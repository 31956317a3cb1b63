//! C layouts of libibverbs and librdmacm, for softverbs.
