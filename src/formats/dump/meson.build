sources += files(
  'dot.c',
  'json.c',
  'survey.c',
  'text.c',
  'why.c',
  'words.c',
)

# The page becomes two C strings, between which the plan is written. Reading the files makes the build depend on them.
page = fs.read('page.html').replace('@STYLE@', fs.read('page.css')).replace('@SCRIPT@', fs.read('page.js'))
halves = page.replace('\\', '\\\\').replace('"', '\\"').replace('?', '\\?').replace('\n', '\\n').split('@PLAN@')
configure_file(output: 'page.h',
               configuration: {'PAGE_BEFORE_PLAN': '"' + halves[0] + '"', 'PAGE_AFTER_PLAN': '"' + halves[1] + '"'})
