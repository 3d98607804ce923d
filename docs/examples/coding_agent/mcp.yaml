clients:
  files:
    preset: filesystem
    path: ${WORKSPACE}
    required: true
    tools:
      include: [list_directory, search_files, read_text_file, write_file, edit_file]
  git:
    preset: git
    path: ${WORKSPACE}
    required: true
    tools:
      prefix: ""  # Its tools' names start with git_ already.
      include: [git_status, "git_diff*", git_log, git_add, git_commit]
