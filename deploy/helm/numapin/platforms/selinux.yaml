# For nodes that enforce container-selinux, as RHEL and Fedora do. Add it to the platform's own file.
securityContext:
  seLinuxOptions:
    type: spc_t
