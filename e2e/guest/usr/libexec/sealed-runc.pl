# Serves runc from a sealed memory file, to which /run/sealed-runc leads.
# Otherwise runc makes such a copy of itself for every container, and QEMU translates each copy anew.
use strict;
use constant {SYS_MEMFD_CREATE => 319, MFD_ALLOW_SEALING => 2, F_ADD_SEALS => 1033, EVERY_SEAL => 15};

open(my $packaged, "<:raw", "/usr/sbin/runc") or die $!;
open(my $writable, ">&=", syscall(SYS_MEMFD_CREATE, my $name = "runc", MFD_ALLOW_SEALING)) or die $!;
syswrite($writable, join("", <$packaged>)) or die $!;
fcntl($writable, F_ADD_SEALS, EVERY_SEAL) or die $!;

# A file that is open for writing cannot be executed.
open(my $readable, "<", "/proc/$$/fd/" . fileno($writable)) or die $!;
close($writable);
symlink("/proc/$$/fd/" . fileno($readable), "/run/sealed-runc") or die $!;
sleep;
