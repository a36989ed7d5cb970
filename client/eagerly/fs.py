"""Files on local disk, in memory, on gs:// and s3://, and behind plugins. These calls run in this process.

    NotFoundError            no such file, or no such parent directory on disk
    AbortedError             a file that was replaced while it was being read
    AlreadyExistsError       `copy` without `overwrite=True`; `make_directory` twice
    FailedPreconditionError  a directory where a file is needed, a directory that is not empty, a closed file
    PermissionDeniedError    the system or the store refused
    ResourceExhaustedError   a full disk
    UnavailableError         a store's outage: after a few retries, or 15 s for the first look-up of an object
    UnimplementedError       an unknown scheme, a missing extra, or an operation that the scheme lacks

Small reads from a store go through a `BlockCache`. Opens and reads check the object's version, so a reader never
mixes two versions. For checkpoints, a scheme must support reading, listing, writing and deleting. An fsspec file system
needs its own `mv` or `cp_file` to replace a file. It reads URLs of its own schemes as it does for `fsspec.open`, and
under another name gets what follows `://`. A file of unknown size, or a gs:// object with `Content-Encoding: gzip`, is
downloaded to the temporary directory when it is opened; `stat` gives 0 or the compressed size.
"""

from eagerly_core.fs import Files as _Files
from eagerly_core.fs import FileSystem, Reader, Stat, Writer
from eagerly_core.fs.cache import BlockCache
from eagerly_core.fs.schemes import configure, register, schemes

_files = _Files(None)

copy = _files.copy
create = _files.create
delete = _files.delete
delete_directory = _files.delete_directory
exists = _files.exists
glob = _files.glob
is_directory = _files.is_directory
list_directory = _files.list_directory
make_directories = _files.make_directories
make_directory = _files.make_directory
open = _files.open
read_bytes = _files.read_bytes
replace = _files.replace
stat = _files.stat
write_bytes = _files.write_bytes

__all__ = [
    "BlockCache", "FileSystem", "Reader", "Stat", "Writer", "configure", "copy", "create", "delete",
    "delete_directory", "exists", "glob", "is_directory", "list_directory", "make_directories", "make_directory",
    "open", "read_bytes", "register", "replace", "schemes", "stat", "write_bytes",
]  # fmt: skip
