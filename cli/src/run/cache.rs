//! The directory into which the libraries and the device tree are unpacked.

use std::borrow::Cow;
use std::ffi::CString;
use std::fs::{self, DirBuilder, File};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io};

static LIBIBVERBS: &[u8] = softverbs_embed::include_cdylib!(softverbs_dropin);
static LIBRDMACM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/librdmacm.so.1"));

/// What has not been used for this long is removed when something new is unpacked.
const KEEP: Duration = Duration::from_secs(30 * 24 * 3600);

/// Something to unpack.
pub enum Entry {
    File(Cow<'static, [u8]>),
    /// A symbolic link to this path.
    Link(String),
}

/// A directory that only this user can change.
pub struct Cache(PathBuf);

impl Cache {
    pub fn open() -> Result<Self, String> {
        let absolute =
            |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let home = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
        // SAFETY: it has no argument and cannot fail.
        let user = unsafe { libc::geteuid() };
        let shared = absolute("TMPDIR").unwrap_or("/tmp".into()).join(format!("softverbs-{user}"));
        let mut reasons = Vec::new();
        for dir in home.map(|home| home.join("softverbs")).into_iter().chain([shared]) {
            match prepare(&dir, user) {
                Ok(()) => return Ok(Self(dir)),
                Err(error) => reasons.push(format!("{}: {error}", dir.display())),
            }
        }
        Err(format!(
            "no place to unpack the libraries ({}); set XDG_CACHE_HOME",
            reasons.join("; ")
        ))
    }

    /// The directory that holds the drop-in libraries.
    pub fn libraries(&self) -> Result<PathBuf, String> {
        let both =
            [("libibverbs.so", LIBIBVERBS), ("librdmacm.so", LIBRDMACM)].map(|(name, bytes)| {
                let soname = format!("{name}.1");
                [(soname.clone(), Entry::File(bytes.into())), (name.into(), Entry::Link(soname))]
            });
        self.unpack("lib", both.as_flattened())
    }

    /// A directory with these entries. It is named after them, so it never changes under a program.
    pub fn unpack(&self, kind: &str, entries: &[(String, Entry)]) -> Result<PathBuf, String> {
        let (mut sum, mut size) = (crc32fast::Hasher::new(), 0);
        for (path, entry) in entries {
            let bytes = match entry {
                Entry::File(bytes) => bytes,
                Entry::Link(target) => target.as_bytes(),
            };
            sum.update(path.as_bytes());
            sum.update(bytes);
            size += bytes.len();
        }
        let dir = self.0.join(format!("{kind}-{size:x}-{:08x}", sum.finalize()));
        // A cleaner of temporary files may have removed a part.
        let is_whole = || entries.iter().all(|(path, _)| dir.join(path).symlink_metadata().is_ok());
        if !is_whole() {
            self.prune();
            let failed = |error| format!("cannot write {}: {error}", dir.display());
            entries
                .iter()
                .try_for_each(|(path, entry)| place(&dir.join(path), entry))
                .map_err(failed)?;
        }
        let _ = File::open(&dir).and_then(|dir| dir.set_modified(SystemTime::now()));
        Ok(dir)
    }

    fn prune(&self) {
        for old in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let ours = ["lib-", "tree-"]
                .iter()
                .any(|kind| old.file_name().as_bytes().starts_with(kind.as_bytes()));
            let age =
                old.metadata().and_then(|it| it.modified()).ok().and_then(|at| at.elapsed().ok());
            if ours && age.is_some_and(|age| age > KEEP) {
                let _ = fs::remove_dir_all(old.path());
            }
        }
    }
}

/// Makes `dir` if need be, and checks that libraries can safely be loaded from it.
fn prepare(dir: &Path, user: u32) -> io::Result<()> {
    let path = dir.as_os_str().as_bytes();
    if path.iter().any(|byte| b" :;$".contains(byte)) {
        return Err(io::Error::other(
            "LD_PRELOAD cannot hold a path with a space, colon, semicolon or $",
        ));
    }
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let metadata = dir.symlink_metadata()?;
    if !metadata.is_dir() || metadata.uid() != user || metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other("it is not a directory that only this user can change"));
    }
    let (path, mut mount) = (CString::new(path)?, MaybeUninit::<libc::statvfs>::zeroed());
    // SAFETY: the path is a string, and `mount` is a valid place whose zeros are a value.
    let flags = unsafe {
        libc::statvfs(path.as_ptr(), mount.as_mut_ptr());
        mount.assume_init().f_flag
    };
    if flags & (libc::ST_NOEXEC | libc::ST_RDONLY) != 0 {
        return Err(io::Error::other("its file system is mounted noexec or read-only"));
    }
    Ok(())
}

/// Puts an entry in place whole, even while another process does the same.
fn place(path: &Path, entry: &Entry) -> io::Result<()> {
    path.parent()
        .map_or(Ok(()), |parent| DirBuilder::new().recursive(true).mode(0o755).create(parent))?;
    let draft = path.with_file_name(format!(".draft-{}", std::process::id()));
    let written = match entry {
        Entry::File(bytes) => fs::write(&draft, bytes),
        Entry::Link(target) => symlink(target, &draft),
    };
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(&draft)))
}
