# Everyday questions, all model-written. A reply is right if it has one of the words between the bars.
What is the capital of France?: paris
What is the capital of Japan?: tokyo
What is the capital of Italy?: rome
What is the capital of Egypt?: cairo
What is the capital of Spain?: madrid
What is the capital of Germany?: berlin
What is the capital of Russia?: moscow
What is the capital of Canada?: ottawa
What is the capital of Greece?: athens
What is the capital of China?: beijing
On which continent is Kenya?: africa
On which continent is Peru?: south america
Which is the largest ocean?: pacific
Which is the highest mountain on Earth?: everest
Which river flows through London?: thames
Which river flows through Egypt?: nile
In which country is the Taj Mahal?: india
In which city is the Statue of Liberty?: new york
Which language is spoken in Brazil?: portuguese
Which currency is used in Japan?: yen
Which is the largest planet?: jupiter
Which planet is called the red planet?: mars
Which planet is closest to the sun?: mercury
Which planet is famous for its rings?: saturn
What is the name of our galaxy?: milky way
Which star is closest to Earth?: sun|proxima
What is the chemical formula of water?: h2o|h₂o
What is the chemical symbol of gold?: au
Which gas do plants take in from the air?: carbon dioxide|co2
Which gas do people need to breathe?: oxygen
Which force makes things fall?: gravity|gravitational
What is frozen water called?: ice
What is the hardest natural mineral?: diamond
Which is the lightest element?: hydrogen
Which organ pumps blood?: heart
Which organs do we breathe with?: lungs
Which molecule carries genes?: dna
How do plants make their food?: photosynthesis
Which pigment makes leaves green?: chlorophyll
Which instrument measures temperature?: thermometer
Which is the largest animal?: whale
Which is the fastest land animal?: cheetah
Which is the tallest animal?: giraffe
Which insect makes honey?: bee|bees|honeybee|honeybees
What does a caterpillar turn into?: butterfly|butterflies|moth
What do pandas mostly eat?: bamboo
What is a baby dog called?: puppy|pup
What is a baby cat called?: kitten
Which animal gives us wool?: sheep
How many legs does a spider have?: eight|8
Who wrote Romeo and Juliet?: shakespeare
Who painted the Mona Lisa?: leonardo|vinci
Who wrote the Harry Potter books?: rowling
Who developed the theory of relativity?: einstein
Who first walked on the moon?: armstrong
Who was the first president of the United States?: washington
Who wrote On the Origin of Species?: darwin
Who invented the telephone?: bell
Who wrote Oliver Twist?: dickens
Who painted The Starry Night?: gogh
In which year did the Second World War end?: "1945"
Which ship sank in 1912 after hitting an iceberg?: titanic
Which people built the pyramids of Giza?: egyptians|egyptian
Who is the king of the Greek gods?: zeus
Which detective lives in Baker Street?: holmes
How many days are in a week?: seven|7
How many months are in a year?: twelve|12
How many sides does a triangle have?: three|3
How many minutes are in an hour?: sixty|60
How many letters are in the English alphabet?: 26|twenty-six
What is 2 plus 2?: four|4
What is 3 times 3?: nine|9
What is 10 minus 4?: six|6
What is half of 100?: fifty|50
What is the square root of 16?: four|4
What is the opposite of hot?: cold|cool
What is the opposite of up?: down
What is the opposite of early?: late
What is the plural of mouse?: mice
What is the past tense of go?: went
Which day comes after Monday?: tuesday
Which month comes after March?: april
Which season comes after winter?: spring
What colour is a ripe banana?: yellow
What colour do blue and yellow paint make?: green
Which fruit is wine made from?: grape|grapes
What is cheese made from?: milk
Which grain is sushi made with?: rice
What is the main ingredient of guacamole?: avocado|avocados
Which country does pizza come from?: italy|italian
What is the Spanish word for hello?: hola
What is the French word for thank you?: merci
What does CPU stand for?: central processing unit
What does HTML stand for?: markup language
Which keyword defines a function in Python?: def
Which company makes the iPhone?: apple
Which instrument has black and white keys?: piano
Which sport is played at Wimbledon?: tennis
What do you call a person who flies a plane?: pilot
Where do people go to borrow books?: library|libraries
